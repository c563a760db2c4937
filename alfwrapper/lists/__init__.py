"""Address list files. A form that is not understood is refused, never half read.

source    the file as text: gzip, encodings, limits
census    a quick count of large files
rows      text lists, with bulk as the fast path for plain rows
objects   JSON lists
records   what one row or object means, from its columns and values
entries   the result
"""

from __future__ import annotations

import re
from contextlib import closing
from itertools import chain

from alfwrapper.errors import Error, printable
from alfwrapper.lists.census import require_room
from alfwrapper.lists.entries import AddressList, Refusal
from alfwrapper.lists.rows import read_rows
from alfwrapper.lists.source import read_text
from alfwrapper.parsing.prefixes import MAX_ENTRIES

__all__ = ["AddressList", "read_list"]

# A bracket also opens an IPv6 address, as in [2001:db8::]/32.
JSON = re.compile(r'\s*(?:\{|\[\s*(?:["{\[\]]|\Z))')


def read_list(path: str, room: int = MAX_ENTRIES) -> AddressList:
    """Read a list of at most `room` entries, or raise Error with one line that says why not."""
    entries = AddressList(path, room)
    try:
        with closing(read_text(path)) as rest:
            first = next(rest, "")
            require_room(path, room, bool(JSON.match(first)), entries)
            if JSON.match(first):
                from alfwrapper.lists.objects import read_objects

                read_objects("".join(chain([first], rest)), entries)
            else:
                read_rows(chain([first], rest), entries)
        if not entries:
            raise Refusal("the file lists no addresses; add some, or take it out of the rules")
    except Refusal as refusal:
        place = f"{path}:{refusal.line}" if refusal.line else path
        raise Error(printable(f"{place}: {refusal}")) from None
    except MemoryError:
        raise Error(printable(f"{path}: there is not enough memory to read this list; use a shorter one")) from None
    return entries
