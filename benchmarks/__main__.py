"""Runs the sections, each in network namespaces of its own, and writes their figures."""

from __future__ import annotations

import argparse
import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from . import page, plots
from .bench import Bench, Invalid, lab
from .progress import Progress
from .results import Section
from .sections import NAMES

_PACKAGES = {
    "gcc": "gcc", "ip": "iproute2", "ethtool": "ethtool", "nft": "nftables", "iptables": "iptables",
    "ipset": "ipset", "xdp-filter": "xdp-tools",
}  # fmt: skip


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="short lists and few rounds, written to a scratch folder")
    add("--only", nargs="+", choices=NAMES, metavar="NAME", help=f"some of: {', '.join(NAMES)}")
    add("--lists", type=Path, metavar="DIR", help="published address lists (*.txt, *.json); no packet is sent for them")
    options = parser.parse_args()
    missing = [package for tool, package in _PACKAGES.items() if not shutil.which(tool)]
    if not plots.available():
        missing.append("python3-matplotlib")
    if os.geteuid():
        parser.error("namespaces and BPF need root; run this with sudo")
    if missing:
        parser.error(f"tools are missing; run `apt-get install {' '.join(missing)}`")
    if options.lists and not options.lists.is_dir():
        parser.error(f"{options.lists}: not a folder")
    return options


def main() -> int:
    options = _options()
    names = [name for name in NAMES if name in (options.only or NAMES)]
    root = Path(tempfile.mkdtemp(prefix="alfwrapper-benchmarks-")) if options.quick else lab.ROOT
    progress, started = Progress(len(names)), time.monotonic()
    done: dict[str, Section] = {}
    with lab.private_files() as product:
        for name in names:
            progress.begin(name)
            try:
                with Bench(product, progress, options.quick, options.lists) as bench:
                    done[name] = importlib.import_module(f".sections.{name}", __package__).run(bench)
            except Invalid as error:
                progress.end(f"no figures: {error}")
                continue
            progress.end("done")
            for plot in done[name].plots:
                plots.draw(plot, root / page.PLOTS)
            page.update(root, name, done[name])
            if options.only:
                print(page.all_tables(done[name]), flush=True)
    print(page.summary(done))
    print(f"\n{len(done)} of {len(names)} sections in {time.monotonic() - started:.0f} s")
    print(f"wrote {root / page.PAGE} and {root / page.FIGURES}")
    return len(done) != len(names)


if __name__ == "__main__":
    sys.exit(main())
