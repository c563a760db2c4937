"""A file as blocks of text, whatever it is packed and encoded in, within fixed limits."""

from __future__ import annotations

import codecs
import os
import select
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain

from alfwrapper.lists.entries import Refusal

BLOCK = 1 << 16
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
# The little-endian mark of UTF-32 begins with that of UTF-16, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# What editors and web pages leave in text, unseen.
UNSEEN = {"\ufeff": "", "\u200b": "", "\u200e": "", "\xa0": " ", "\x85": "\n", "\u2028": "\n", "\u2029": "\n"}


def read_text(path: str) -> Generator[str, None, None]:
    """Blocks that may end in mid-line. Every line break is a newline."""
    with closing(_read(path)) as raw:
        head, blocks = _peek(_limited(raw))
        if head.startswith(GZIP):
            head, blocks = _peek(_limited(_gunzip(blocks)))
        if not head:
            raise Refusal("the file is empty; check the download, or take it out of the rules")
        for magic, kind in ARCHIVES.items():
            if head.startswith(magic):
                raise Refusal(f"this is {kind}, not an address list; unpack it, or save it as text")
        yield from _decode(blocks, _encoding(head))


def _read(path: str) -> Generator[bytes, None, None]:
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
        if status.st_size > MAX_BYTES:
            raise _too_large()
        if stat.S_ISREG(status.st_mode):
            yield from iter(lambda: os.read(fd, BLOCK), b"")
        else:
            yield from _drain(fd)
    except OSError as error:
        raise Refusal(f"cannot read the list: {error.strerror}; check the file") from None
    finally:
        os.close(fd)


def _drain(fd: int) -> Iterator[bytes]:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    patience = PATIENCE
    while True:
        start = time.monotonic()
        if patience <= 0 or not poll.poll(1000 * min(SILENCE, patience)):
            raise Refusal("gave up waiting for this pipe or device to end; save the list to a file first")
        patience -= time.monotonic() - start
        block = os.read(fd, BLOCK)
        if not block:
            return
        yield block


def _too_large() -> Refusal:
    return Refusal(f"the list is larger than {MAX_BYTES >> 20} MiB unpacked; keep only the addresses, or split it")


def _limited(blocks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > MAX_BYTES:
            raise _too_large()
        yield block


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the start to tell the format, however a pipe cuts it, and all the blocks again."""
    head = bytearray()
    for block in blocks:
        head += block
        if len(head) >= 4096:
            break
    return bytes(head), chain([bytes(head)], blocks)


def _gunzip(blocks: Iterable[bytes]) -> Iterator[bytes]:
    import zlib

    member = zlib.decompressobj(wbits=31)
    try:
        for block in blocks:
            while block:
                if member.eof:
                    block = block.lstrip(b"\0")  # gzip(1) allows padding after a member.
                    if not block:
                        break
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(block, BLOCK)
                block = member.unused_data if member.eof else member.unconsumed_tail
    except zlib.error:
        raise Refusal("the gzip data is damaged; download the list again") from None
    if not member.eof:
        raise Refusal("the gzip data is cut short; download the list again")


def _encoding(head: bytes) -> str:
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:8:2], head[1:8:2]
    if len(head) >= 8 and all(even) and not any(odd):
        return "utf-16-le"
    if len(head) >= 8 and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8"


def _decode(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    # Metadata may be in any 8-bit encoding: addresses are ASCII in all of them.
    decoder = codecs.getincrementaldecoder(encoding)("replace" if encoding == "utf-8" else "strict")
    after_return = False
    try:
        for block in blocks:
            text = decoder.decode(block)
            if not text:
                continue
            if "\0" in text:
                raise Refusal("this is binary data, not an address list; use text, CSV or JSON, plain or gzipped")
            if after_return:
                text = text.removeprefix("\n")
            after_return = text.endswith("\r")
            if "\r" in text:
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            if not text.isascii():
                for unseen, plain in UNSEEN.items():
                    text = text.replace(unseen, plain)
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise Refusal(f"the {encoding.upper()} text is damaged or cut short; save the list again as UTF-8") from None
