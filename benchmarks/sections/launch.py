"""From the command to the end of a program that does nothing."""

from __future__ import annotations

from pathlib import Path

from .. import commands
from ..bench import Bench, lab
from ..results import Section, Table, Target

_RULES = ("--allow", f"{commands.ALLOWED} 192.0.2.0/24 2001:db8::/32")
_BARE, _WARM = "`python3 -c pass`", "alfwrapper, short list, warm cache"
_CACHE = Path("/var/cache/alfwrapper")  # A tmpfs in the benchmark's own mount namespace.


def run(bench: Bench) -> Section:
    service = bench.lab.serve(*_RULES)
    commands.check_port("alfwrapper")
    service.stop()
    bare, short = [lab.PYTHON, "-c", "pass"], commands.launcher(bench, *_RULES)
    kept = commands.launcher(bench, *_RULES, "--interface", "lo")

    def start(command: list[object]) -> float:
        return commands.cost(bench, command).seconds * 1e3

    def cold(number: int) -> float:
        for path in _CACHE.rglob("*"):
            if path.is_file():
                path.unlink()
        return start(short)

    cases = {
        _BARE: lambda _: start(bare),
        _WARM: lambda _: start(short),
        "the same with `--interface`, which starts a keeper": lambda _: start(kept),
    }
    times = bench.interleave("warm cache", cases, bench.pick(41, 3))
    first = bench.interleave("empty cache", {"bare": cases[_BARE], "cold": cold}, bench.pick(5, 1), warm=False)
    rows = [[name, spent, spent / times[_BARE]] for name, spent in times.items()]
    rows.append(["alfwrapper, short list, empty cache", first["cold"], first["cold"] / first["bare"]])
    table = Table("Wall time through an installed entry script", ["command", "ms", "starts of bare Python"], rows)
    target = Target("launch, short list, warm cache: starts of bare Python", times[_WARM] / times[_BARE], "at most", 6)
    return Section("Launch", [table], [target])
