from __future__ import annotations

import argparse
import json
from typing import Any

from ..bpf import own_maps
from ..bpf.kernel_filter import KernelFilter
from ..bpf.own_maps import OwnMap
from ..bpf.set_entries import KEYED, require_index
from ..control.apply import locked
from ..enforce import running
from ..errors import Error, printable, say
from ..kernel import bpf
from ..report import status_formats
from . import arguments as shared

_KINDS = {
    bpf.HASH: "hash", bpf.ARRAY: "array", bpf.PERCPU_HASH: "percpu_hash", bpf.PERCPU_ARRAY: "percpu_array",
    bpf.LRU_HASH: "lru_hash", bpf.LRU_PERCPU_HASH: "lru_percpu_hash", bpf.LPM_TRIE: "lpm_trie",
}  # fmt: skip


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [MAP [KEY [VALUE | --delete]]] [--json]"
    shared.add_filter_name(parser)
    add = parser.add_argument
    add("map", nargs="?", metavar="MAP", help="show this map's entries; without it, list the maps")
    add("key", nargs="?", metavar="KEY", help="show this entry's value, or exit with 1 if there is none")
    add("value", nargs="?", metavar="VALUE", help="set the entry to this")
    add("--delete", action="store_true", help="remove the entry; in an array, set it to zero")
    add("--json", action="store_true", help="print JSON")


def _shown(own: OwnMap, data: bytes) -> str:
    """A per-CPU map has a value for each CPU. Integers are added up."""
    codec = own.value_codec()
    values = [codec.show(data[at : at + codec.size]) for at in range(0, len(data), (codec.size + 7) // 8 * 8)]
    return str(sum(map(int, values))) if codec.is_integer else " | ".join(dict.fromkeys(values))


def _print_table(rows: list[dict[str, Any]], headings: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
    else:
        cells = [[row[heading] for heading in headings] for row in rows]
        print(*status_formats.columns([tuple(map(str.upper, headings)), *cells]), sep="\n")


def _list_maps(maps: dict[str, OwnMap], as_json: bool) -> None:
    rows = [
        {
            "map": name,
            "type": _KINDS.get(own.map.shape.type, "other"),
            "key": own.key_codec().name if own.map.shape.type in KEYED else "-",
            "value": own.value_codec().name if own.map.shape.type in KEYED else "-",
            "capacity": own.map.shape.entries,
        }
        for name, own in sorted(maps.items())
    ]
    _print_table(rows, ("map", "type", "key", "value", "capacity"), as_json)


def _list_entries(own: OwnMap, as_json: bool) -> None:
    codec = own.key_codec()
    rows = [{"key": codec.show(key), "value": _shown(own, value)} for key, value in own.map.items().items()]
    rows.sort(key=lambda row: int(row["key"]) if codec.is_integer else row["key"])
    _print_table(rows, ("key", "value"), as_json)


def _entry(options: argparse.Namespace, loaded: KernelFilter, own: OwnMap) -> int:
    try:
        key = own.key_codec().parse(options.key)
    except ValueError as error:
        raise ValueError(f"the key {options.key}: {error}") from None
    require_index(own.name, own.map.shape, key)
    if options.value is not None:
        own.put(key, own.value_codec().parse(options.value))
        own_maps.note_change(loaded, own, key)
    elif options.delete:
        if own.exact(key) is None:
            raise ValueError(f"there is no entry {options.key}")
        own.remove(key)
        own_maps.note_change(loaded, own, key)
    elif (value := own.map.get(key)) is None:
        say(f"{own.name} has no entry {options.key}")
        return 1
    else:
        shown = _shown(own, value)
        print(json.dumps({"key": own.key_codec().show(key), "value": shown}) if options.json else printable(shown))
    return 0


def execute(options: argparse.Namespace) -> int:
    if options.delete and (options.key is None or options.value is not None):
        raise Error("--delete takes a MAP and a KEY, and no VALUE")
    target = running.find(options.name)
    maps = own_maps.find(target.loaded)
    if options.map is None:
        _list_maps(maps, options.json)
        return 0
    if (own := maps.get(options.map)) is None:
        raise Error(f"{target.name} has no map {options.map}; it has {', '.join(sorted(maps)) or 'none'}")
    if own.map.shape.type not in KEYED:
        raise Error(f"{own.name}: only hashes, arrays and LPM tries can be read and changed")
    if options.key is None:
        _list_entries(own, options.json)
        return 0
    try:
        with locked():
            return _entry(options, target.loaded, own)
    except ValueError as error:
        raise Error(f"{own.name}: {error}") from None
