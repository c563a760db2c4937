"""A filter in the kernel: its maps, its programs, and the label that says whose it is."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import Error
from ..kernel import bpf
from . import image, layouts


class Label(NamedTuple):
    """What never changes while a filter lives."""

    name: str
    kinds: list[str]
    cookies: list[int]  # Of its sockets. None of them for XDP.
    own_filter: str = ""  # A digest.
    format: int = layouts.FORMAT

    def packed(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def kernel_name(owner: int, role: str) -> str:
    """The 15 characters that the kernel keeps. Four letters tell the roles apart."""
    return f"alf{owner:08x}{role[:4]}"


def owner_of(held: bpf.Map | bpf.Program) -> int | None:
    digits = held.name[3:11]
    if held.name.startswith("alf") and len(digits) == 8 and set(digits) <= set("0123456789abcdef"):
        return int(digits, 16)
    return None


def now() -> int:
    """The clock of the filters."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class KernelFilter:
    def __init__(self, maps: Iterable[bpf.Map], programs: Iterable[bpf.Program]) -> None:
        self.maps = {held.name[11:]: held for held in maps if owner_of(held) is not None}
        self.programs = {program.name[11:]: program for program in programs}
        self.id = self["label"].id
        self.owner = owner_of(self["label"]) or 0
        fields = json.loads(self["label"].get(layouts.FIRST) or b"{}")
        # Any format has these three, so a filter of another version can be found and named.
        self.label = Label(fields["name"], fields.get("kinds", []), fields["cookies"], "", fields["format"])
        if self.label.format == layouts.FORMAT:
            self.label = Label(**fields)

    def __getitem__(self, role: str) -> bpf.Map:
        return self.maps[role[:4]]

    def __setitem__(self, role: str, held: bpf.Map) -> None:
        self.maps[role[:4]] = held

    def __contains__(self, role: str) -> bool:
        return role[:4] in self.maps

    @property
    def is_xdp(self) -> bool:
        return "xdp" in self.programs

    def first(self, role: str) -> bytes:
        value = self[role].get(layouts.FIRST)
        assert value is not None
        return value

    def require_known_format(self) -> None:
        if self.label.format != layouts.FORMAT:
            raise Error(f"{self.label.name} was loaded by another version of alfwrapper; it still filters; restart it")

    def notes(self) -> Any:
        self.require_known_format()
        return image.read_notes(self["table"])

    def swap(self, filled: bpf.Map) -> None:
        """Every packet after this call sees the new table."""
        self["rules"].put(layouts.FIRST, filled.fd.to_bytes(4, "little"))
        self["table"] = filled
