"""Reading the same entries in each form of list file, against Python's own parser and against plain rows."""

from __future__ import annotations

import csv
import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from alfwrapper.addresses.lists import read_list

from ..bench import Bench, require
from ..results import Section, Table, Target

_PLAIN = "plain prefixes"
_COUNTRIES = ("BR", "DE", "IN", "JP", "NO", "US", "ZA")


def _files(size: int) -> dict[str, str]:
    """Each form holds the same /24 networks."""
    numbers = random.Random(0).sample(range(1 << 16, 224 << 16), size)
    rows = [(f"{n >> 16}.{n >> 8 & 255}.{n & 255}", _COUNTRIES[n % 7], n % 60_000) for n in numbers]
    objects = [{"prefix": f"{net}.0/24", "country": country, "asn": asn} for net, country, asn in rows]
    return {
        _PLAIN: "".join(f"{net}.0/24\n" for net, _, _ in rows),
        "ranges": "".join(f"{net}.0-{net}.255\n" for net, _, _ in rows),
        "CSV": "network,country,name\n" + "".join(f"{net}.0/24,{cc},AS{asn}\n" for net, cc, asn in rows),
        "CSV with quotes": "name,network\n" + "".join(f'"Org {asn}, {cc}",{net}.0/24\n' for net, cc, asn in rows),
        "CSV of ranges": "start,end,country\n" + "".join(f"{net}.0,{net}.255,{cc}\n" for net, cc, _ in rows),
        "JSON array": json.dumps([item["prefix"] for item in objects]),
        "JSON objects": json.dumps({"prefixes": objects}),
        "JSON lines": "\n".join(map(json.dumps, objects)),
    }


def _parse_only(form: str, path: Path) -> object:
    with path.open(newline="") as file:
        if form == "JSON lines":
            return list(map(json.loads, file))
        return json.load(file) if form.startswith("JSON") else sum(1 for _ in csv.reader(file))


def _seconds(work: Callable[[], object], _round: int) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def run(bench: Bench) -> Section:
    size = bench.pick(1_000_000, 20_000)
    paths = {form: bench.lab.write(form.replace(" ", "-"), text) for form, text in _files(size).items()}
    expected = read_list(str(paths[_PLAIN])).codes
    cases: dict[tuple[str, str], Callable[[int], float]] = {}
    for form, path in paths.items():
        require(len(expected[4]) == size and read_list(str(path)).codes == expected, f"{form} gives other entries")
        cases[form, "ours"] = partial(_seconds, partial(read_list, str(path)))
        cases[form, "parser"] = partial(_seconds, partial(_parse_only, form, path))
    times = bench.interleave("list forms", cases, bench.pick(5, 2), warm=False)
    to_parser = {form: times[form, "ours"] / times[form, "parser"] for form in paths}
    to_plain = {form: times[form, "ours"] / times[_PLAIN, "ours"] for form in paths}
    table = Table(
        f"Reading {size:,} IPv4 prefixes. The parser is `csv.reader` or `json` alone, on the same file",
        ["form", "CPU seconds", "times the parser's", "times the plain prefixes'"],
        [[form, times[form, "ours"], to_parser[form], to_plain[form]] for form in paths],
    )
    targets = [
        Target(f"reading {form}: times the parser's time", to_parser[form], "at most", 4)
        if form in ("JSON objects", "JSON lines")
        else Target(f"reading {form}: times the plain prefixes' time", to_plain[form], "under", 5)
        for form in paths
        if form != _PLAIN
    ]
    return Section("Forms of list files", [table], targets)
