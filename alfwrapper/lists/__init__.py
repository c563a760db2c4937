"""Address list files. A form that is not understood is refused, never half read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from alfwrapper.errors import Error, printable
from alfwrapper.lists import source
from alfwrapper.lists.entries import AddressList, Refusal
from alfwrapper.lists.rows import read_rows
from alfwrapper.parsing.prefixes import MAX_ENTRIES

__all__ = ["AddressList", "parse_list", "read_list"]

# A bracket also opens an IPv6 address, as in [2001:db8::]/32.
JSON = re.compile(r'\s*(?:\{|\[\s*(?:["{\[\]]|\Z))')


def read_list(
    path: str, limit: int = MAX_ENTRIES, *, select: str = "", match: str = "", may_be_empty: bool = False
) -> AddressList:
    """Read a file of at most `limit` entries, or raise Error with one line that says why not.

    `select`, `match` and `may_be_empty` are a set's Select=, Match= and MayBeEmpty=.
    """
    with _refusals_as_errors(path):
        return _read(source.decode(source.read_bytes(path)), AddressList(path, limit), select, match, may_be_empty)


def parse_list(
    data: bytes, name: str, limit: int = MAX_ENTRIES, *, select: str = "", match: str = "", may_be_empty: bool = False
) -> AddressList:
    """Like read_list(), for downloaded bytes. Messages call them `name`."""
    with _refusals_as_errors(name):
        return _read(source.decode(data), AddressList(name, limit), select, match, may_be_empty)


def _read(text: str, entries: AddressList, select: str, match: str, may_be_empty: bool) -> AddressList:
    if select:
        import json

        import jmespath  # type: ignore

        try:
            text = json.dumps(jmespath.search(select, json.loads(text)) or [])
        except ValueError as error:
            raise Refusal(f"Select=: {error}") from None
    if match:
        found = ((row, re.search(match, row)) for row in text.split("\n"))
        text = "\n".join(("-".join(hit.groups()) or row) if hit else "" for row, hit in found)
    if JSON.match(text):
        from alfwrapper.lists.objects import read_objects

        entries.description = "JSON"
        read_objects(text, entries)
    else:
        entries.description = "text"
        read_rows((text[start : start + 65536] for start in range(0, len(text), 65536)), entries)
    if not entries and not may_be_empty:
        raise Refusal("the file lists no addresses; add some, or take it out of the rules")
    return entries


@contextmanager
def _refusals_as_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        place = f"{name}:{refusal.line}" if refusal.line else name
        raise Error(printable(f"{place}: {refusal}")) from None
    except MemoryError:
        raise Error(printable(f"{name}: there is not enough memory to read this list; use a shorter one")) from None
