"""The files that users write, as text."""

from __future__ import annotations

import json
import os
import stat

from ..errors import Error
from . import ownership


def decode(data: bytes, errors: str = "replace") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_bytes(path: str, limit: int, wanted: str) -> bytes:
    """Up to one byte more than the limit. /dev/null, which masks a unit, is empty."""
    try:
        with open(path, "rb", opener=ownership.opener) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) and os.path.realpath(path) != os.devnull:
                raise Error(f"{path}: not a regular file; give {wanted}")
            return file.read(limit + 1)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; give {wanted} that you can read") from None
