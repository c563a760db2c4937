"""A filter in the kernel: its maps, its programs, and the label that says whose it is."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..errors import Error
from ..kernel import bpf, cgroups, clock, diag
from ..rules.table import BUILT_IN_KINDS
from . import layouts, membership

_ATTACHMENT_FORMAT = 3
_RECORDS = ("cgroup_part", "cgroup")


class Label(NamedTuple):
    """What never changes while a filter lives. KernelFilter adds the kinds and the sockets that came later."""

    name: str
    kinds: list[str]
    cookies: list[int]  # Of the sockets that it was made for.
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
    """A cgroup that a filter is on. Its record is a frozen map, which lives as long as the programs there do.

    The ingress program has it in the role "cgroup", and the others as "cgroup_part".
    """

    path: str
    id: int
    namespace: int  # The network namespace that it was attached from.
    guard: bool
    kinds: Sequence[str]  # Those that the programs have.
    format: int = _ATTACHMENT_FORMAT
    is_whole: bool = True  # Not stored.

    @property
    def is_outdated(self) -> bool:
        """Its programs are those of an earlier release."""
        return self.format < _ATTACHMENT_FORMAT

    def open(self) -> bpf.Descriptor:
        return cgroups.open_folder(self.path, may_be_root="machine" in self.kinds)

    def fields(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self))

    @classmethod
    def read(cls, record: bpf.Map) -> Attachment:
        fields = json.loads(record.get(layouts.FIRST) or b"{}")
        place = str(fields["path"]), int(fields["id"]), int(fields["namespace"]), bool(fields["guard"])
        return cls(*place, list(map(str, fields.get("kinds", ()))), int(fields["format"]), role_of(record) == "cgroup")


def frozen(owner: int, role: str, fields: dict[str, Any]) -> bpf.Map:
    """A map that holds one JSON document for good."""
    text = json.dumps(fields).encode()
    made = bpf.Map.create(kernel_name(owner, role), bpf.Shape(bpf.ARRAY, 4, len(text), 1))
    made.put(layouts.FIRST, text)
    made.freeze()
    return made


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
        self.maps = {role: each for role, each in roles if role and role not in _RECORDS}
        self.records = [each for wanted in _RECORDS for role, each in roles if role == wanted]
        self.attachments = list({each.id: each for each in map(Attachment.read, self.records)}.values())
        self.programs = {role_of(program): program for program in programs}
        self.id = self["label"].id
        self.owner = owner_of(self["label"]) or 0
        self.label = Label.read(self["label"])
        self.label.kinds[:] = sorted({*self.label.kinds, *(kind for each in self.attachments for kind in each.kinds)})
        if "sockets" in self:
            self.label.cookies.extend(membership.read(self["sockets"]).keys() - self.label.cookies)

    def __getitem__(self, role: str) -> bpf.Map:
        return self.maps[role]

    def __contains__(self, role: str) -> bool:
        return role in self.maps

    def first(self, role: str, layout: Any) -> Any:
        """The only element of an array."""
        return layout.from_buffer_copy(self[role].get(layouts.FIRST))

    def fits(self, entry: diag.Entry) -> bool:
        """Whether a socket uses enough option memory to have this filter on."""
        program = self.programs.get("tcp" if entry.endpoint.tcp else "udp")
        return bool(program and entry.option_memory >= max(program.size, 1))

    @property
    def is_machine(self) -> bool:
        return "machine" in self.label.kinds

    @property
    def is_readable(self) -> bool:
        """Any other filter can still be found and named. Those of 0.1.0 lack the built-in kinds."""
        is_known = self.label.format == layouts.FORMAT and all(a.format <= _ATTACHMENT_FORMAT for a in self.attachments)
        return is_known and set(BUILT_IN_KINDS) <= set(self.label.kinds)

    def require_known_format(self) -> None:
        if not self.is_readable:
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
