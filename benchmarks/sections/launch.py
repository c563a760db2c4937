"""From the command to the end of a program that does nothing."""

from __future__ import annotations

import subprocess
from pathlib import Path

from .. import commands
from ..bench import PORT, Bench, lab, require, tool
from ..results import Samples, Section, Table, Target

_RULES = ("--allow", f"{commands.ALLOWED} 192.0.2.0/24 2001:db8::/32")
_BARE, _WARM = "`python3 -c pass`", "`run --listen`, short list, warm cache"
_WHOLE = "`run RULES -- PROGRAM`, which filters a cgroup"
_SERVER = f"import socket; server = socket.create_server(('', {PORT})); print('ready', flush=True); open(0).read()"
_STANDARD = "argparse, ctypes, enum, json, mmap, re, signal, socket, typing"
_IMPORTS = "import gc, sys; gc.disable(); sys.path += sys.argv[1:]; import alfwrapper.control.run.starting; gc.freeze()"
_TIMED = Path(commands.__file__).with_name("timed_launch.py")
_CACHE = Path("/var/cache/alfwrapper")  # A tmpfs in the benchmark's own mount namespace.


def _check_whole_program(bench: Bench) -> None:
    process = bench.lab.spawn("run", *_RULES, "--", lab.PYTHON, "-c", _SERVER, stdin=subprocess.PIPE)
    require(process.stdout.readline() == "ready\n", "the program does not start in a filtered cgroup")
    commands.check_port("alfwrapper on a cgroup")
    process.communicate()


def _parts(bench: Bench, launches: dict[str, list[object]]) -> Table:
    environment = [f"{name}={value}" for name, value in bench.lab.environment.items()]
    parts: dict[str, dict[str, Samples]] = {}
    for _ in range(bench.pick(21, 3)):
        for name, command in launches.items():
            lines = tool("env", "-i", *environment, lab.PYTHON, "-IS", _TIMED, bench.lab.product, *command[1:])
            for part, milliseconds in (line.split("\t") for line in lines.splitlines()):
                parts.setdefault(part, {}).setdefault(name, Samples()).values.append(float(milliseconds))
    title = "Where the time goes between Python's own start and the program's, in ms"
    return Table(title, ["part", *launches], [[part, *times.values()] for part, times in parts.items()])


def run(bench: Bench) -> Section:
    service = bench.lab.serve(*_RULES)
    commands.check_port("alfwrapper")
    service.stop()
    _check_whole_program(bench)
    whole = commands.launcher(bench, *_RULES, listen=False)
    bare, short = [lab.PYTHON, "-c", "pass"], commands.launcher(bench, *_RULES)
    isolated = [lab.PYTHON, "-IS", "-c"]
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
        "only importing the standard modules that `run` needs": lambda _: start([*isolated, f"import {_STANDARD}"]),
        "only importing all that `run` needs": lambda _: start([*isolated, _IMPORTS, bench.lab.product]),
        _WARM: lambda _: start(short),
        "the same with `--interface`, which starts a keeper": lambda _: start(kept),
        _WHOLE: lambda _: start(whole),
    }
    times = bench.interleave("warm cache", cases, bench.pick(41, 3))
    parts = _parts(bench, {_WARM: short, _WHOLE: whole})
    first = bench.interleave("empty cache", {"bare": cases[_BARE], "cold": cold}, bench.pick(5, 1), warm=False)
    rows = [[name, spent, spent / times[_BARE]] for name, spent in times.items()]
    rows.append(["`run --listen`, short list, empty cache", first["cold"], first["cold"] / first["bare"]])
    table = Table("Wall time through an installed entry script", ["command", "ms", "starts of bare Python"], rows)
    targets = [
        Target(f"{name}: starts of bare Python", times[name] / times[_BARE], "at most", 3) for name in (_WARM, _WHOLE)
    ]
    return Section("Launch", [table, parts], targets)
