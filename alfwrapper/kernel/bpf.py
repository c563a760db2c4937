"""bpf(2): the commands that alfwrapper needs."""

from __future__ import annotations

import errno
import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .libc import address, buffer, syscall

_MAP_CREATE, _LOOKUP, _UPDATE, _DELETE, _NEXT_KEY, _PROG_LOAD = range(6)
_TEST_RUN, _PROG_NEXT_ID, _MAP_NEXT_ID, _PROG_BY_ID, _MAP_BY_ID, _INFO = range(10, 16)
_PIN, _ATTACH, _DETACH, _QUERY, _BTF_LOAD, _FREEZE, _LINK_CREATE, _BIND_MAP = 6, 8, 9, 16, 18, 22, 28, 35
_ITERATOR_CREATE = 33

HASH, ARRAY, PERCPU_HASH, PERCPU_ARRAY, LRU_HASH, LRU_PERCPU_HASH, LPM_TRIE = 1, 2, 5, 6, 9, 10, 11
ARRAY_OF_MAPS, HASH_OF_MAPS, SK_STORAGE, RINGBUF = 12, 13, 24, 27
PER_CPU = (PERCPU_HASH, PERCPU_ARRAY, LRU_PERCPU_HASH)
NO_PREALLOC, MMAPABLE, INNER_MAP = 1, 1 << 10, 1 << 12
SOCKET_FILTER, XDP, CGROUP_SKB, CGROUP_SOCK, CGROUP_SOCK_ADDR, CGROUP_SOCKOPT, SK_LOOKUP = 1, 6, 8, 9, 18, 25, 30
_TRACING, _ATTACH_ITERATOR, _ATTACH_SK_LOOKUP = 26, 28, 36
# A cgroup's hooks.
INGRESS, EGRESS, BIND4, BIND6, CONNECT4, CONNECT6, SENDMSG4, SENDMSG6, SETSOCKOPT = 0, 1, 8, 9, 10, 11, 14, 15, 22
SOCK_CREATE, POST_BIND4, POST_BIND6 = 2, 12, 13
_ALLOW_MULTI, _REPLACE = 2, 4
INSTRUCTION = struct.Struct("<BBhi")  # Operation, registers, offset, immediate.
CALL, OWN_FUNCTION = 0x85, 1 << 4
_BUSY, _DISCARDED = 1 << 31, 1 << 30


def _bpf(command: int, layout: str, *fields: int | bytes) -> int:
    attributes = buffer(struct.pack("=" + layout, *fields))
    return syscall("bpf", command, attributes, len(attributes))


def _info(fd: int, request: bytes) -> bytes:
    info = buffer(request)
    _bpf(_INFO, "IIQ", fd, len(info), address(info))
    return info.raw


def _ids(command: int) -> Iterator[int]:
    attributes = buffer(12)
    with suppress(FileNotFoundError):
        while True:
            syscall("bpf", command, attributes, len(attributes))
            attributes.raw = attributes.raw[4:8] + bytes(8)
            yield int.from_bytes(attributes.raw[:4], "little")


def possible_cpus() -> int:
    try:
        with open("/sys/devices/system/cpu/possible") as file:
            return int(file.read().replace(",", "-").split("-")[-1]) + 1
    except OSError:
        return 8192  # The kernel's own limit. Too much room is harmless.


class Descriptor:
    """Closes with its last reference."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: object = os.close) -> None:
        assert callable(close)  # Bound early: at exit the os module may be gone.
        close(self.fd)

    def pin(self, path: str) -> None:
        """Keep it alive until that file is removed. The path is in a bpf file system."""
        name = buffer(os.fsencode(path) + b"\0")
        _bpf(_PIN, "QII", address(name), self.fd, 0)


class Shape(NamedTuple):
    type: int
    key_size: int
    value_size: int
    entries: int
    flags: int = 0

    @property
    def memory(self) -> int:
        """About the most kernel memory that such a map can take."""
        value = (self.value_size + 7) // 8 * 8 * (possible_cpus() if self.type in PER_CPU else 1)
        if self.type == RINGBUF:
            return self.entries + 3 * mmap.PAGESIZE
        if self.type in (ARRAY, PERCPU_ARRAY, ARRAY_OF_MAPS):
            return self.entries * value + mmap.PAGESIZE
        return self.entries * (self.key_size + value + 72) * (2 if self.type == LPM_TRIE else 1)


def _plain_types(size: int) -> Descriptor:
    """BTF in which type 1 is an int, and type 2 an array of them with this many bytes."""
    types = struct.pack("=4I6I", 1, 1 << 24, 4, 32, 0, 3 << 24, 0, 1, 1, size // 4)
    names = b"\0int\0"
    data = buffer(struct.pack("=HBx5I", 0xEB9F, 1, 24, 0, len(types), len(types), len(names)) + types + names)
    return Descriptor(_bpf(_BTF_LOAD, "Q8xI", address(data), len(data)))


class Map(Descriptor):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        kind, self.id, *sizes, name = struct.unpack("=6I16s", _info(fd, bytes(40)))
        self.shape = Shape(kind, *sizes)
        self.name: str = name.rstrip(b"\0").decode()

    @classmethod
    def create(cls, name: str, shape: Shape, template: Map | None = None) -> Map:
        types = _plain_types(shape.value_size) if shape.type == SK_STORAGE else None  # The kernel insists on them.
        typed = (types.fd, 1, 2) if types else (0, 0, 0)
        return cls(_bpf(_MAP_CREATE, "7I15sx4x3I", *shape, template.fd if template else 0, 0, name.encode(), *typed))

    @classmethod
    def by_id(cls, number: int) -> Map:
        return cls(_bpf(_MAP_BY_ID, "3I", number, 0, 0))

    @classmethod
    def every(cls) -> Iterator[Map]:
        for number in _ids(_MAP_NEXT_ID):
            with suppress(FileNotFoundError):
                yield cls.by_id(number)

    def _value_size(self) -> int:
        size = self.shape.value_size
        return (size + 7) // 8 * 8 * possible_cpus() if self.shape.type in PER_CPU else size

    def _element(self, command: int, key: bytes, value: int = 0) -> None:
        assert len(key) == self.shape.key_size
        key_buffer = buffer(key)
        _bpf(command, "I4xQQQ", self.fd, address(key_buffer), value, 0)

    def get(self, key: bytes) -> bytes | None:
        """A per-CPU map gives every CPU's value, each padded to 8 bytes."""
        value = buffer(self._value_size())
        try:
            self._element(_LOOKUP, key, address(value))
        except FileNotFoundError:
            return None
        return value.raw

    def put(self, key: bytes, value: bytes) -> None:
        assert len(value) == self.shape.value_size
        if self.shape.type in PER_CPU:
            value = value.ljust((len(value) + 7) // 8 * 8, b"\0") * possible_cpus()
        value_buffer = buffer(value)
        self._element(_UPDATE, key, address(value_buffer))

    def delete(self, key: bytes) -> None:
        with suppress(FileNotFoundError):
            self._element(_DELETE, key)

    def items(self) -> dict[bytes, bytes]:
        found = {}
        key = buffer(self.shape.key_size)
        previous = 0
        # The walk starts over when its place is deleted, so it needs an end of its own.
        for _ in range(4 * self.shape.entries):
            try:
                _bpf(_NEXT_KEY, "I4xQQ", self.fd, previous, address(key))
            except FileNotFoundError:
                break
            previous = address(key)
            if (value := self.get(key.raw)) is not None:
                found[key.raw] = value
        return found

    def freeze(self) -> None:
        _bpf(_FREEZE, "I", self.fd)

    def memory(self, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
        """The values of an MMAPABLE array."""
        return mmap.mmap(self.fd, self.shape.value_size * self.shape.entries, access=access)


def attached_ids(cgroup: Descriptor, hook: int, with_inherited: bool = False) -> tuple[int, ...]:
    """The programs on a cgroup itself, or all that run for it. Each cgroup holds 64 at most."""
    ids = buffer(4 * 1024)
    attributes = buffer(struct.pack("=4IQI100x", cgroup.fd, hook, with_inherited, 0, address(ids), 1024))
    syscall("bpf", _QUERY, attributes, len(attributes))
    return struct.unpack_from(f"={struct.unpack_from('=I', attributes, 24)[0]}I", ids)


class Rejected(Exception):
    """The verifier refused a program. The message is the end of its log."""


class Program(Descriptor):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.id, self.size, name = struct.unpack("=4xI12xI40x16s", _info(fd, bytes(80)))
        self.name: str = name.rstrip(b"\0").decode()

    @classmethod
    def load(cls, name: str, kind: int, code: bytes, hook: int = 0) -> Program:
        instructions, licence = buffer(code), buffer(b"GPL\0")
        start = (kind, len(code) // 8, address(instructions), address(licence))
        end = (0, 0, name.encode(), 0, _ATTACH_SK_LOOKUP if kind == SK_LOOKUP else hook)
        layout = "IIQQ IIQ II15sxII"
        try:
            return cls(_bpf(_PROG_LOAD, layout, *start, 0, 0, 0, *end))
        except OSError as error:
            if error.errno in (errno.EPERM, errno.ENOMEM, errno.EMFILE):
                raise
            log = buffer(16 << 20)
            with suppress(OSError):
                return cls(_bpf(_PROG_LOAD, layout, *start, 1, len(log), address(log), *end))
            raise Rejected(log.value.decode(errors="replace") or error.strerror) from None

    @classmethod
    def every(cls, ids: Iterable[int] | None = None) -> Iterator[Program]:
        """All programs, or those of `ids` that still exist."""
        for number in _ids(_PROG_NEXT_ID) if ids is None else ids:
            with suppress(FileNotFoundError):
                yield cls(_bpf(_PROG_BY_ID, "3I", number, 0, 0))

    def map_ids(self) -> tuple[int, ...]:
        ids = buffer(4 * 128)
        (count,) = struct.unpack_from("=I", _info(self.fd, struct.pack("=52xIQ", 128, address(ids))), 52)
        return struct.unpack_from(f"={min(count, 128)}I", ids)

    def bind(self, kept: Map) -> None:
        """Keep a map alive, and findable, for as long as the program lives."""
        _bpf(_BIND_MAP, "3I", self.fd, kept.fd, 0)

    def watch_lookups(self) -> Descriptor:
        """Run an SK_LOOKUP program in this network namespace while the result is open."""
        namespace = Descriptor(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        return Descriptor(_bpf(_LINK_CREATE, "4I", self.fd, namespace.fd, _ATTACH_SK_LOOKUP, 0))

    def attach_to(self, cgroup: Descriptor, hook: int, replaced: Program | None = None) -> None:
        """Beside any other programs there. It stays until it is detached or the cgroup is gone."""
        how = (_ALLOW_MULTI | _REPLACE, replaced.fd) if replaced else (_ALLOW_MULTI, 0)
        _bpf(_ATTACH, "5I", cgroup.fd, self.fd, hook, *how)

    def detach_from(self, cgroup: Descriptor, hook: int) -> None:
        _bpf(_DETACH, "4I", cgroup.fd, self.fd, hook, 0)

    def test_run(self, frame: bytes, repeat: int = 1) -> tuple[int, int]:
        """Judge an Ethernet frame without sending it. Gives the result and nanoseconds per run."""
        data = buffer(frame)
        attributes = buffer(struct.pack("=4IQQII", self.fd, 0, len(frame), 0, address(data), 0, repeat, 0))
        syscall("bpf", _TEST_RUN, attributes, len(attributes))
        result, nanoseconds = struct.unpack("=4xI28xI", attributes.raw)
        return result, nanoseconds


def iterate(function: int, code: bytes) -> bytes:
    """All that a program writes when the kernel's iterator with this BTF id runs it."""
    instructions, licence = buffer(code), buffer(b"GPL\0")
    start = (_TRACING, len(code) // 8, address(instructions), address(licence))
    program = Descriptor(_bpf(_PROG_LOAD, "IIQQ44xI36xI", *start, _ATTACH_ITERATOR, function))
    link = Descriptor(_bpf(_LINK_CREATE, "4I", program.fd, 0, _ATTACH_ITERATOR, 0))
    iterator = Descriptor(_bpf(_ITERATOR_CREATE, "2I", link.fd, 0))
    return b"".join(iter(lambda: os.read(iterator.fd, 1 << 16), b""))


class Ring:
    """One reader at a time. It can be given to select()."""

    def __init__(self, ring: Map) -> None:
        self._map = ring
        self._size = ring.shape.entries
        self._consumer = memoryview(mmap.mmap(ring.fd, mmap.PAGESIZE)).cast("Q")
        # The kernel maps the data twice in a row, so a record that wraps reads straight through.
        self._pages = mmap.mmap(ring.fd, mmap.PAGESIZE + 2 * self._size, access=mmap.ACCESS_READ, offset=mmap.PAGESIZE)
        self._producer = memoryview(self._pages).cast("Q")

    def fileno(self) -> int:
        return self._map.fd

    def read(self) -> Iterator[bytes]:
        end = self._producer[0]
        while self._consumer[0] < end:
            at = mmap.PAGESIZE + self._consumer[0] % self._size
            (header,) = struct.unpack_from("=I", self._pages, at)
            if header & _BUSY:
                return
            length = header & ~_DISCARDED
            if not header & _DISCARDED:
                yield self._pages[at + 8 : at + 8 + length]
            self._consumer[0] += (length + 15) // 8 * 8
