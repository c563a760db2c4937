"""The program on Docker's cgroup that keeps a proxy's port closed until it has its container's rules."""

from __future__ import annotations

from collections.abc import Iterable

from ...bpf import stock
from ...kernel import bpf, cgroups, diag

_NAME = "alf_gate_1"  # With the version of its map.


def _program(path: str) -> bpf.Program | None:
    ids = bpf.attached_ids(cgroups.open_folder(path), bpf.INGRESS)
    return next((each for each in bpf.Program.every(ids) if each.name == _NAME), None)


def _opened(path: str) -> bpf.Map | None:
    return bpf.Map.by_id(program.map_ids()[0]) if (program := _program(path)) else None


def is_on(path: str) -> bool:
    return bool(_program(path))


def close(path: str) -> None:
    """A gate that is there stays as it is."""
    if not is_on(path):
        code = stock.gate()
        opened = bpf.Map.create(_NAME, code.tables["opened"].shape)
        program = bpf.Program.load(_NAME, bpf.CGROUP_SKB, code.patched({"opened": opened.fd}), bpf.INGRESS)
        program.attach_to(cgroups.open_folder(path), bpf.INGRESS)


def remove(path: str) -> None:
    if program := _program(path):
        program.detach_from(cgroups.open_folder(path), bpf.INGRESS)


def open_for(path: str, cookies: Iterable[int]) -> None:
    """It also forgets the sockets that have closed."""
    if opened := _opened(path):
        listed = opened.items().keys()  # Before the sockets, since another process may be adding some.
        alive = (*diag.listeners(), *diag.listeners())  # One dump can skip a socket while others come and go.
        for key in listed - {each.cookie.to_bytes(8, "little") for each in alive}:
            opened.delete(key)
        for cookie in cookies:
            opened.put(cookie.to_bytes(8, "little"), bytes(8))


def closed_sockets(path: str) -> list[diag.Entry]:
    opened = _opened(path)
    found = diag.listeners(cgroups=cgroups.ids(path)) if opened else []
    return [e for e in found if opened and e.is_unconnected and opened.get(e.cookie.to_bytes(8, "little")) is None]
