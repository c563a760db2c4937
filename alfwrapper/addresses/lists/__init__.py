"""Address list files. A form that is not understood is refused, never half read. docs/lists.md has the forms."""

from __future__ import annotations

import gc
import re
from contextlib import suppress
from typing import Any

from ...errors import Error, printable
from ..prefixes import MAX_ENTRIES
from . import source
from .entries import AddressList, Refusal
from .rows import Rows
from .values import looks_like_address

__all__ = ["AddressList", "EmptyList", "ended_in", "parse_list", "read_list"]

# A bracket also opens an IPv6 address, as in [2001:db8::]/32.
JSON = re.compile(r'\s*(?:\{|\[\s*(?:["{\[\]]|\Z))')
COMMENT = re.compile(r"(?m)^ *(?:#|//|<!--).*")
# In YAML, each line is a key, an item, a comment or indented. A list with no key's value needs no YAML parser.
KEY = r"""["']?[^\W\d][\w ./-]*["']?:"""
NOT_YAML = re.compile(rf"(?m)^(?![\s#\]}}]|$|-(?: |$)|---|\.\.\.|%YAML|{KEY}(?: |$))")
YAML_VALUE = re.compile(rf"(?m)^ *(?:- +)?(?:{KEY} +(?!\[\]$)[^\s#]|\{{|\[[\"'\d])")
# A server's reply often names the client's address, and no other.
MESSAGE = re.compile(
    r"(?i:\b(?:you|your|please|sorry|error|forbidden|unauthori[sz]ed|too many|try again|exceeded|rate.limit\w*)\b)"
    r"|(?i:access denied)|^\W*[\da-f]*[.:][\da-f.:]+,? (?:(?:is|was|has|does|did|can|cannot)\b|[a-z]+ \w+ .*[.!]$)"
)


class EmptyList(Error):
    """A file that could be read, and that lists no address."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.is_blank = not text.strip()
        self.has_commented_address = bool(re.search(r"\d\.\d+\.\d+\.\d|[0-9A-Fa-f]::|(:[0-9A-Fa-f]+){7}", text))


def read_list(path: str, limit: int = MAX_ENTRIES, **how: Any) -> AddressList:
    """Read at most `limit` entries from a file, or raise Error. `how` is as for parse_list()."""
    return parse_list(None, path, limit, **how)


def ended_in(path: str, *, select: str = "", match: str = "", **_: object) -> dict[int, set[int]]:
    """The codes that an allow list marks as revoked or expired, by IP version, as far as it can be read."""
    entries = AddressList(path)
    entries.denies, entries.forgives = False, True
    with suppress(Error, Refusal):
        _read_text(source.decode(source.read_bytes(path)), entries, select, match)
    return {version: set(codes) for version, codes in entries.ended.items()}


def parse_list(
    data: bytes | None,
    name: str,
    limit: int = MAX_ENTRIES,
    *,
    select: str = "",
    match: str = "",
    may_be_empty: bool = False,
    denies: bool | None = None,
) -> AddressList:
    """Messages call the bytes `name`. Without `data`, that is the path of the file to read.

    `select`, `match` and `may_be_empty` are a set's options. `denies` says which kind of rule the list is for.
    """
    entries, text, was_collecting = AddressList(name, limit), "", gc.isenabled()
    entries.denies = denies
    gc.disable()  # It would scan the millions of parsed JSON values again and again, and they form no cycles.
    try:
        text = source.decode(source.read_bytes(name) if data is None else data)
        _read_text(text, entries, select, match)
        if not (entries or may_be_empty or any(entries.ended.values())):
            cause = f"{entries.selection or 'the file'} lists no addresses" if text else "the file is empty"
            raise EmptyList(printable(f"{name}: {cause}; check it, or use it in a set with MayBeEmpty=yes"), text)
    except Refusal as refusal:
        message = f"{entries.place(entries.to_line(refusal.line))}: {refusal}"
        if not (entries.selection or JSON.match(text)):
            from .matches import advice

            # Once the last address is commented out, the titles and totals around it no longer look like a list.
            if not entries and not looks_like_address(COMMENT.sub("", text)) and looks_like_address(text):
                raise EmptyList(printable(message), text) from None
            message += advice(text, name if data is None else "")
        raise Error(printable(message)) from None
    except MemoryError:
        raise Error(printable(f"{name}: there is not enough memory to read this list; use a shorter one")) from None
    finally:
        if was_collecting:
            gc.enable()
    return entries


def _read_text(text: str, entries: AddressList, select: str, match: str) -> None:
    start, is_json = text[:20_000].rpartition("\n")[0] if text[20_000:] else text, JSON.match(text)
    is_yaml = not (is_json or match or NOT_YAML.search(start)) and (select or YAML_VALUE.search(start))
    if is_json or (is_yaml and re.search(rf"(?m)^(?: *- |{KEY})", start)):
        from .objects import read_objects

        if match and not select:
            raise Refusal("this is JSON, and Match= is for text; add Select=, or Select=@ for the whole file")
        read_objects(text, entries, select, not is_json)
    elif match:
        from .matches import read_matches

        read_matches(text, entries, match)
    else:
        Rows(entries).read(text)
        if select and entries:
            raise Refusal("Select= is for JSON and YAML, and would leave this file whole; pick its rows with Match=")
    if len(entries) == 1 and not (is_json or entries.selection):
        for line, row in enumerate(start.split("\n"), 1):
            if not row.lstrip().startswith(";") and MESSAGE.search(re.split("#|//", row)[0]):
                fix = "check where the file came from, or put a # before a note of your own"
                raise Refusal(f"this reads like a message that mentions an address, not like a list; {fix}", line)
