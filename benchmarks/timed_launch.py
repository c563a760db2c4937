"""Usage: python3 -IS timed_launch.py FOLDER run ...

Runs alfwrapper from that folder with a clock on each part of a launch. In place of starting the program, it prints
each part's name and wall time in milliseconds. It imports nothing that `run` would not.
"""

from __future__ import annotations

import gc
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

spent: dict[str, float] = {}


def time_calls(owner: object, name: str, part: str) -> None:
    function = getattr(owner, name)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            spent[part] += time.perf_counter() - start

    spent[part] = 0
    setattr(owner, name, timed)


def main() -> None:
    sys.path.append(sys.argv.pop(1))
    gc.disable()  # As the command does.
    start = time.perf_counter()
    import os

    from alfwrapper import cli
    from alfwrapper.bpf import kernel_filter, stock
    from alfwrapper.cli import run  # noqa: F401
    from alfwrapper.kernel import bpf, cgroups, leaf

    spent["importing modules"] = time.perf_counter() - start
    time_calls(bpf.Program, "load", "the kernel verifies and compiles the programs")
    time_calls(kernel_filter.KernelFilter, "swap", "the kernel waits for all CPUs, to put in the table")
    time_calls(cgroups, "move", "the kernel waits for all CPUs, to move into the cgroup")
    time_calls(leaf.Leaf, "__init__", "forking the process that will remove the cgroup")
    time_calls(stock.StockPrograms, "program", "reading the cache and setting the switches")

    def report(*_: object) -> None:
        spent["the arguments, the rules, the maps and all else"] = time.perf_counter() - start - sum(spent.values())
        print("".join(f"{part}\t{seconds * 1e3}\n" for part, seconds in spent.items()), end="", flush=True)
        os._exit(0)

    os.execve = report  # type: ignore[assignment]
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
