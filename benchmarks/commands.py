"""Whole commands: the installed form of alfwrapper, and what a run of one takes."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import NamedTuple

from alfwrapper.packaging import launcher as installed

from .bench import PORT, Bench, lab, require, tool

DENIED, ALLOWED = "127.66.0.1", "127.0.0.1"

# A child's peak memory starts at its parent's, so a small parent stands between.
_TIMER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def launcher(bench: Bench, *rules: object, listen: bool = True) -> list[object]:
    """`alfwrapper run` on byte-compiled modules, with a program that ends at once."""
    script = bench.lab.write("bin/alfwrapper", installed.text(lab.PYTHON, str(bench.lab.product)), 0o755)
    return [script, "run", *(("--listen", PORT) if listen else ()), *rules, "--", "/bin/true"]


def cost(bench: Bench, command: Sequence[object]) -> Cost:
    environment = [f"{name}={value}" for name, value in bench.lab.environment.items()]
    seconds, kibibytes = tool("env", "-i", *environment, lab.PYTHON, "-IS", "-c", _TIMER, *command).split()[-2:]
    return Cost(float(seconds), int(kibibytes) * 1024 / 1e6)


def check_port(name: str) -> None:
    """Of whatever listens in the current namespace."""

    def connects(source: str, wait: float) -> bool:
        try:
            lab.connect(source, wait=wait).close()
        except socket.timeout:
            return False
        return True

    require(connects(ALLOWED, 2), f"{name} drops an allowed client")
    require(not connects(DENIED, 0.05), f"{name} passes a denied client")
