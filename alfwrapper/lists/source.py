"""A list's bytes, and the text in them, within fixed limits."""

from __future__ import annotations

import io
import os
import select
import stat
import time
from collections.abc import Iterator

from alfwrapper.lists.entries import Refusal

MAX_BYTES = 256 << 20
SILENCE = 5.0  # Seconds that a pipe may send nothing.
PATIENCE = 30.0  # Seconds that a pipe may keep us waiting in all.

GZIP = b"\x1f\x8b"
ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"BZh9": "a bzip2 archive",
}
# Line breaks, and the invisible characters that editors and web pages leave in text.
REPLACEMENTS = {
    **dict.fromkeys(["\r\n", "\r", "\x85", "\u2028", "\u2029"], "\n"),
    **dict.fromkeys("\ufeff\u200b\u200e", ""),
    "\xa0": " ",
}


def read_bytes(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer for ever.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "not a file name")
        raise Refusal(f"cannot open the list: {cause}; check the path and its permissions") from None
    try:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise Refusal("this is a directory; name a list file in it")
        _check_size(status.st_size)
        return b"".join(_blocks(fd))
    except OSError as error:
        raise Refusal(f"cannot read the list: {error.strerror}; check the file") from None
    finally:
        os.close(fd)


def _blocks(fd: int) -> Iterator[bytes]:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    patience, size = PATIENCE, 0
    while True:
        start = time.monotonic()
        if patience <= 0 or not poll.poll(1000 * min(SILENCE, patience)):
            raise Refusal("gave up waiting for this pipe or device to end; save the list to a file first")
        patience -= time.monotonic() - start
        block = os.read(fd, 1 << 20)
        if not block:
            return
        size += len(block)
        _check_size(size)
        yield block


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Refusal(f"the list is larger than {MAX_BYTES >> 20} MiB unpacked; keep only the addresses, or split it")


def decode(data: bytes) -> str:
    """Unpack and decode a list. Every line break becomes a newline."""
    from json import detect_encoding

    if data.startswith(GZIP):
        data = _gunzip(data)
    _check_size(len(data))
    if not data:
        raise Refusal("the file is empty; check the download, or take it out of the rules")
    for magic, kind in ARCHIVES.items():
        if data.startswith(magic):
            raise Refusal(f"this is {kind}, not an address list; unpack it, or save it as text")
    encoding = detect_encoding(data)
    try:
        # Notes may be in any 8-bit encoding, because addresses are ASCII in all of them.
        text = data.decode(encoding, "replace" if encoding.startswith("utf-8") else "strict")
    except UnicodeError:
        raise Refusal(f"the {encoding.upper()} text is damaged or cut short; save the list again as UTF-8") from None
    if "\0" in text:
        raise Refusal("this is binary data, not an address list; use text, CSV or JSON, plain or gzipped")
    for old, new in REPLACEMENTS.items():
        if old[0] in text:
            text = text.replace(old, new)
    return text


def _gunzip(data: bytes) -> bytes:
    import gzip
    import zlib

    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except EOFError:
        raise Refusal("the gzip data is cut short; download the list again") from None
    except (OSError, zlib.error):
        raise Refusal("the gzip data is damaged; download the list again") from None
