"""A list's bytes, and the text in them, within fixed limits."""

from __future__ import annotations

import io
import os
import re
import select
import time

from ...files import ownership
from ...files.text import decode as decode_text
from .entries import Refusal

MAX_BYTES = 256 << 20
MAX_LINES = 15_000_000
SILENCE = 5.0  # Seconds that a pipe may send nothing.
PATIENCE = 30.0  # Seconds that a pipe may keep us waiting in all.
NO_LIST = re.compile(r"(?i)/$|^__MACOSX/|(?:^|/)(?:\.|readme|licen[cs]e|copyright)")  # In a zip archive.
# Line breaks, and the invisible characters that editors and web pages leave in text.
REPLACEMENTS = {
    **dict.fromkeys(["\r\n", "\r", "\x85", "\u2028", "\u2029"], "\n"),
    **dict.fromkeys("\ufeff\u200b\u200e", ""),
    "\xa0": " ",
}


def read_bytes(path: str) -> bytes:
    data, patience, poll = io.BytesIO(), PATIENCE, select.poll()
    try:
        with open(path, "rb", 0, opener=ownership.opener) as file:
            poll.register(file, select.POLLIN)
            while data.tell() <= MAX_BYTES:
                start = time.monotonic()
                if patience <= 0 or not poll.poll(1000 * min(SILENCE, patience)):
                    raise Refusal("gave up waiting for this pipe or device to end; save the list to a file first")
                patience -= time.monotonic() - start
                if not data.write(os.read(file.fileno(), 1 << 20)):
                    break
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "not a file name")
        raise Refusal(f"cannot open the list: {cause}; check the path and its permissions") from None
    return data.getvalue()


def decode(data: bytes) -> str:
    """Unpack and decode a list. Every line break becomes a newline."""
    if data.startswith((b"\x1f\x8b", b"PK\3\4")) and len(data) <= MAX_BYTES:
        data = _unzip(data) if data.startswith(b"PK") else _gunzip(data)
    if len(data) > MAX_BYTES:
        raise Refusal(f"the list is larger than {MAX_BYTES >> 20} MiB unpacked; keep only the addresses, or split it")
    # Notes may be in any 8-bit encoding, because addresses are ASCII in all of them.
    text = decode_text(data)
    if "\0" in text:
        raise Refusal("this is binary data; use text, plain or packed with gzip or zip")
    if text.endswith("\ufffd") and b"\0" in data:
        raise Refusal("the UTF-16 or UTF-32 text is cut short; save the list again as UTF-8")
    for old, new in REPLACEMENTS.items():
        if old[0] in text:
            text = text.replace(old, new)
    if text.count("\n") > MAX_LINES:
        raise Refusal(f"the list has more than {MAX_LINES:,} lines; remove blank lines and comments")
    return text


def _gunzip(data: bytes) -> bytes:
    import gzip
    import zlib

    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (EOFError, OSError, zlib.error):
        raise Refusal("the gzip data is damaged or cut short; download the list again") from None


def _unzip(data: bytes) -> bytes:
    import zipfile
    import zlib

    if data.count(b"PK\1\2") > 1000:  # Each starts an entry of the directory, which zipfile reads whole.
        raise Refusal("the zip archive holds over 1,000 files; unpack the list, and name that file")
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        files = [file for file in archive.infolist() if not NO_LIST.search(file.filename)]
        if len(files) != 1:
            fix = "unpack the list and name that file, or save a spreadsheet as CSV"
            raise Refusal(f"the zip archive holds {len(files)} files, and not one list; {fix}")
        # zipfile unpacks the other methods without a limit.
        if files[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or files[0].flag_bits & 1:
            raise Refusal("the zip archive is encrypted, or not packed with deflate; unpack the list first")
        return archive.open(files[0]).read(MAX_BYTES + 1)
    except (EOFError, NotImplementedError, OverflowError, ValueError, zipfile.BadZipFile, zlib.error):
        raise Refusal("the zip archive is damaged or cut short; download the list again") from None
