"""A filter in the kernel: its maps, its programs, and the label that says whose it is."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import Error
from ..kernel import bpf, clock
from . import layouts, membership


class Label(NamedTuple):
    """What never changes while a filter lives."""

    name: str
    kinds: list[str]
    cookies: list[int]  # Of the sockets that it was made for. KernelFilter adds those that joined later.
    own_filter: str = ""  # A digest.
    format: int = layouts.FORMAT

    @classmethod
    def read(cls, label_map: bpf.Map) -> Label:
        fields = json.loads(label_map.get(layouts.FIRST) or b"{}")
        if fields["format"] == layouts.FORMAT:
            return cls(**fields)
        # Every format has these fields, so a filter of another version can be found and named.
        return cls(fields["name"], fields.get("kinds", []), fields["cookies"], "", fields["format"])


class Attachment(NamedTuple):
    """A cgroup that a filter is on. Its record is a frozen map, which lives as long as the program there does."""

    path: str
    id: int
    namespace: int  # The network namespace that it was attached from.
    guard: bool
    format: int = 1

    @classmethod
    def read(cls, record: bpf.Map) -> Attachment:
        fields = json.loads(record.get(layouts.FIRST) or b"{}")
        return cls(str(fields["path"]), int(fields["id"]), int(fields["namespace"]), bool(fields["guard"]))


def kernel_name(owner: int, role: str) -> str:
    return f"alf{owner:08x}{layouts.CODES[role]}"


def owner_of(item: bpf.Map | bpf.Program) -> int | None:
    digits = item.name[3:11]
    if item.name.startswith("alf") and len(digits) == 8 and set(digits) <= set("0123456789abcdef"):
        return int(digits, 16)
    return None


def role_of(item: bpf.Map | bpf.Program) -> str:
    """Empty for what is not one of the stock filter's maps or programs."""
    return "" if owner_of(item) is None else layouts.ROLES.get(item.name[11:], "")


def now() -> int:
    """The clock of the filters."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - clock.boot_offset()


class KernelFilter:
    """Maps and programs are known by their roles, which are the keys of layouts.CODES."""

    def __init__(self, maps: Iterable[bpf.Map], programs: Iterable[bpf.Program]) -> None:
        roles = [(role_of(each), each) for each in maps]
        self.maps = {role: each for role, each in roles if role and role != "cgroup"}
        self.records = [each for role, each in roles if role == "cgroup"]
        self.attachments = list(map(Attachment.read, self.records))
        self.programs = {role_of(program): program for program in programs}
        self.id = self["label"].id
        self.owner = owner_of(self["label"]) or 0
        self.label = Label.read(self["label"])
        if "sockets" in self:
            self.label.cookies.extend(membership.read(self["sockets"]).keys() - self.label.cookies)

    def __getitem__(self, role: str) -> bpf.Map:
        return self.maps[role]

    def __contains__(self, role: str) -> bool:
        return role in self.maps

    def first(self, role: str, layout: Any) -> Any:
        """The only element of an array."""
        return layout.from_buffer_copy(self[role].get(layouts.FIRST))

    def require_known_format(self) -> None:
        if self.label.format != layouts.FORMAT:
            raise Error(f"{self.label.name} was loaded by another version of alfwrapper; it still filters; restart it")

    def make_joinable(self) -> None:
        """Give it the map that lists the sockets that join it later. This needs CAP_BPF."""
        self.maps["sockets"] = bpf.Map.create(kernel_name(self.owner, "sockets"), membership.SHAPE)
        for program in self.programs.values():
            program.bind(self["sockets"])

    def swap(self, table: bpf.Map) -> None:
        """Every packet after this call sees the new table."""
        self["rules"].put(layouts.FIRST, table.fd.to_bytes(4, "little"))
        self.maps["table"] = table
