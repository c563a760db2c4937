"""A quick count of a large file, so that the slower readers need not reach the limit on entries to refuse it."""

from __future__ import annotations

import os
import re
from contextlib import closing

from alfwrapper.lists.entries import AddressList
from alfwrapper.lists.source import GZIP, read_text

_ADDRESS = r"(?:[0-9]\.[0-9]+\.[0-9]+\.[0-9]|::|(?::[0-9a-fA-F]{1,4}){7})"
_ROW = rf"\n(?![ \t]*;)[^\n#/]*?(){_ADDRESS}"
_STRING = r'"()(?:[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*)[/"]'
# Below this many bytes an entry, packed or not, a file is a plain list, which is read as fast as it is counted.
_BYTES_EACH = {True: 1, False: 16}


def require_room(path: str, room: int, is_json: bool, entries: AddressList) -> None:
    """Counts rows with an address, or a JSON document's addresses. A pipe cannot be read twice."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < max(room * _BYTES_EACH[file.read(2) == GZIP], 1 << 20):
            return
    pattern, count = re.compile(_STRING if is_json else _ROW), 0
    with closing(read_text(path)) as blocks:
        for block in blocks:
            count += len(pattern.findall(block))
            # A JSON object may spell one entry with two addresses.
            entries.need_room(count // 2 if is_json else count, 0)
