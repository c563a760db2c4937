"""The Select= or Match= line that reads a refused file. It is only shown, never applied."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from os.path import abspath
from typing import Any

from .columns import role_of
from .entries import AddressList, Refusal
from .matches import holds_address, read_matches
from .objects import parse_documents
from .records import VERDICT
from .values import MASK_LIKE, Value, is_host_and_network, looks_like_address, parse_value, split_words

COLUMNS = r'^"?([\da-fA-F:.]+)[\s,;|"]+([\da-fA-F]*[.:][\da-fA-F:.]+)(?![^\s,;|"])'


def advise(message: str, text: str, is_json: bool, path: str) -> str:
    """Replace the message's fix with the lines of a set, if some line is known to work."""
    try:
        line, effect = next(_selects(text) if is_json else _matches(text, message))
    except (StopIteration, Refusal, RecursionError):
        return f"{message}, or pick the entries in a set with {'Select=' if is_json else 'Match='}"
    where = "add this to the set:"
    if path:
        where = f"use the set @NAME, with these lines in /etc/alfwrapper/sets/NAME.set: [Set]  File={abspath(path)} "
    return f"{message.rpartition('; ')[0]}; to read {effect}, {where} {line}"


def _matches(text: str, message: str) -> Iterator[tuple[str, str]]:
    rows = list(filter(holds_address, text.split("\n", 2000)[:2000]))
    words = [word for row in rows for word in split_words(row)]
    # No expression may drop a verdict or a mask, or make an entry of an address in a comment.
    commented = any(holds_address(row.partition("#")[2]) for row in rows)
    if not rows or commented or any(VERDICT.search(word) or MASK_LIKE.fullmatch(word) for word in words):
        return
    candidates = {COLUMNS: "the first two columns as a range"} if "may be a range" in message else {}
    candidates[r"([\d.]+) ?- ?([\d.]+)$"] = "the range at the end of each line"
    candidates = {match: effect for match, effect in candidates.items() if all(re.search(match, row) for row in rows)}
    # Nor may it drop a length, or the end of a range.
    separate = "{" in text or sum(map(looks_like_address, words)) == len(rows)
    if separate and not any(re.fullmatch(r"1?\d?\d", word) for word in words):
        lead = re.match(r"[A-Za-z][\w -]* (?=\S*[.:])", rows[0])
        if lead and sum(row.startswith(lead[0]) for row in rows) >= min(2, len(rows)):
            candidates = {rf"^{lead[0]}(\S+)": f"the word after '{lead[0].strip()}'", **candidates}
        candidates[r"([\da-fA-F]*[.:][\da-fA-F.:/-]+)"] = "every address as an entry"
    for match, effect in candidates.items():
        try:
            read_matches("\n".join(rows), AddressList(""), match)
        except Refusal:
            continue
        yield f"Match={match}", effect


def _selects(text: str) -> Iterator[tuple[str, str]]:
    """Prefer the keys that hold prefixes, and then those that are named for addresses."""
    ranks: dict[str, tuple[bool, bool]] = {}
    first: dict[str, Value] = {}
    for document in parse_documents(text, json.JSONDecoder()):
        for path, key, value in _addresses(document, "", ""):
            if role_of(key) in ("exception", "verdict", "start", "end"):
                return
            if role_of(key) in ("address", "unknown"):
                rank = not parse_value(value).bare, role_of(key) == "address"
                ranks[path] = max(rank, ranks.get(path, rank))
                first.setdefault(path, parse_value(value))
    if any(is_host_and_network(first[host], other) for host in first if ranks[host][1] for other in first.values()):
        return  # Either may be meant, and the wrong one would admit a whole network.
    paths = [path.lstrip(".") for path, rank in ranks.items() if rank[0] or rank == max(ranks.values())]
    if 0 < len(paths) <= 8:
        yield (
            f"Select=[{', '.join(paths)}][]" if paths[1:] else f"Select={paths[0]}",
            "these keys and ignore all others",
        )


def _addresses(value: Any, path: str, key: str) -> Iterator[tuple[str, str, str]]:
    """Each address, with its JMESPath and its key. A key above the record that is no identifier is taken for data."""
    if isinstance(value, list):
        for item in value:
            yield from _addresses(item, f"{path}[]", key)
    elif isinstance(value, dict):
        for name, item in value.items():
            step = name if re.fullmatch(r"[A-Za-z_]\w*", name, re.A) else json.dumps(name)
            is_data = step != name and (isinstance(item, dict) or (isinstance(item, list) and dict in map(type, item)))
            yield from _addresses(item, f"{path}.{'*[]' if is_data else step}", name)
    elif isinstance(value, str) and looks_like_address(value) and re.fullmatch(r"[0-9a-fA-F:./-]+", value):
        yield path, key, value
