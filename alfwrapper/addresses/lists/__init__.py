"""Address list files. A form that is not understood is refused, never half read. docs/lists.md has the forms."""

from __future__ import annotations

import gc
import re

from ...errors import Error, printable
from ..prefixes import MAX_ENTRIES
from . import source
from .entries import AddressList, Refusal, UnknownForm
from .matches import read_matches
from .rows import Rows

__all__ = ["AddressList", "EmptyList", "parse_list", "read_list"]

# A bracket also opens an IPv6 address, as in [2001:db8::]/32.
JSON = re.compile(r'\s*(?:\{|\[\s*(?:["{\[\]]|\Z))')


class EmptyList(Error):
    """A file that could be read, and that lists no address."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.is_blank = not text.strip()
        self.has_commented_address = bool(re.search(r"\d\.\d+\.\d+\.\d|[0-9A-Fa-f]::|(:[0-9A-Fa-f]+){7}", text))


def read_list(
    path: str, limit: int = MAX_ENTRIES, *, select: str = "", match: str = "", may_be_empty: bool = False
) -> AddressList:
    """Read at most `limit` entries, or raise Error. The options are a set's Select=, Match= and MayBeEmpty=."""
    return _read(None, path, limit, select, match, may_be_empty)


def parse_list(
    data: bytes, name: str, limit: int = MAX_ENTRIES, *, select: str = "", match: str = "", may_be_empty: bool = False
) -> AddressList:
    """Like read_list(), for downloaded bytes. Messages call them `name`."""
    return _read(data, name, limit, select, match, may_be_empty)


def _read(data: bytes | None, name: str, limit: int, select: str, match: str, may_be_empty: bool) -> AddressList:
    entries, text, was_collecting = AddressList(name, limit), "", gc.isenabled()
    gc.disable()  # It would scan the millions of parsed JSON values again and again, and they form no cycles.
    try:
        text = source.decode(source.read_bytes(name) if data is None else data)
        if JSON.match(text):
            from .objects import read_json

            if match and not select:
                raise Refusal("this is JSON, and Match= is for text; add Select=, or Select=@ for the whole file")
            read_json(text, entries, select)
        elif match:
            read_matches(text, entries, match)
        else:
            Rows(text, entries).read()
        if not entries and not may_be_empty:
            cause = f"{entries.selection or 'the file'} lists no addresses" if text else "the file is empty"
            raise EmptyList(printable(f"{name}: {cause}; check it, or use it in a set with MayBeEmpty=yes"), text)
    except Refusal as refusal:
        message = str(refusal)
        if isinstance(refusal, UnknownForm) and not entries.selection:
            from .advice import advise

            message = advise(message, text, bool(JSON.match(text)), name if data is None else "")
        raise Error(printable(f"{entries.place(refusal.line)}: {message}")) from None
    except MemoryError:
        raise Error(printable(f"{name}: there is not enough memory to read this list; use a shorter one")) from None
    finally:
        if was_collecting:
            gc.enable()
    return entries
