"""Keeps the machine's filter from shutting out the SSH connection that a command runs from, or sshd's next login.

A login gets in by the machine's own rules, or by an opening: the rules that root has given to its listener.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from ..addresses.ports import describe
from ..bpf import finding
from ..bpf.kernel_filter import KernelFilter
from ..bpf.opened import Opened
from ..enforce import metadata, openings
from ..enforce.judge import Judge
from ..enforce.metadata import Metadata
from ..enforce.targets.base import Connection
from ..enforce.targets.machine import kernel_sockets
from ..errors import Error
from ..kernel import chosen_ports, diag, links, processes, sockets
from ..rules.model import Policy
from ..rules.verdict import RuleFacts
from . import lockout

_KERNEL_TUNNELS = ("wireguard", "vxlan", "geneve")


def _remote_session() -> Connection | None:
    session = lockout.session()
    return session if session and not links.is_local(session.client.packed) else None


def _servers(opened: Opened) -> Iterator[tuple[diag.Entry, str]]:
    """The listeners of sshd and its like, each with its unit."""
    for entry in (each for each in diag.listeners() if each.endpoint.tcp and each.is_exposed and not each.uid):
        if openings.stem(unit := opened.unit_of(entry)) in openings.LOGIN_SERVERS:
            yield entry, unit


def _carriers(session: Connection) -> list[diag.Entry]:
    """The listeners of the tunnel that a connection comes through. The kernel does not say which of its own that is."""
    link = links.by_name(links.towards(session.client.packed) or "")
    if link and link.kind in _KERNEL_TUNNELS:
        return kernel_sockets()
    held: set[int] = set()
    chosen: set[int] | None = None
    with suppress(OSError):
        for pid in processes.holding_tun(link.name) if link and link.kind == "tun" else ():
            held.update(sockets.open_in(pid))
        chosen = chosen_ports.cookies() if held else None
    found = (each for each in diag.listeners() if each.inode in held and each.is_unconnected and each.is_exposed)
    return [each for each in found if each.endpoint.tcp or chosen is None or each.cookie in chosen]


def _admits(rules: Policy | Metadata, slot: int) -> bool:
    facts = RuleFacts.of(rules.section(slot)) if isinstance(rules, Policy) else rules.section(slot).facts
    return facts.dry_run or facts.admits_some


def check_machine(policy: Policy, loaded: KernelFilter | None, opened: Opened) -> None:
    """For new rules of the machine, in its running filter or in a first one."""
    session = _remote_session()

    def is_newly_closed(slot: int) -> bool:
        return (not loaded or _admits(metadata.read(loaded), slot)) and not _admits(policy, slot)

    for entry in _carriers(session) if session else ():
        if is_newly_closed(entry.slot) and not (opened.by(entry) and entry.inode in processes.socket_inodes()):
            port = describe(entry.slot)
            fix = f"add --port {port} --allow any, or use --force"
            raise Error(f"this would lock out your SSH connection, whose tunnel may need port {port}; {fix}")
    for entry, unit in _servers(opened):
        if not opened.by(entry) and is_newly_closed(entry.slot):
            client = session.client if session else "any"
            fix = f"first run `alfwrapper protect {unit} --allow {client}`, or use --force"
            raise Error(f"this would lock out every SSH login on port {entry.port}; {fix}")
    if session and not opened.on_slot(session.port):
        lockout.check_rules(session, policy, loaded)


def _is_lasting(loaded: KernelFilter) -> bool:
    """Whether a filter will be there after a reboot, and after the end of a trial."""
    from .protect import drop_ins, storage

    with suppress(Error):
        unit = (known := metadata.read(loaded)).origin.unit or known.unit
        path = drop_ins.rules_path(unit)
        return bool(unit) and (os.path.exists(path) or not os.path.exists(storage.trial_path(path)))
    return False


def require_lasting(rules: Policy | Metadata, opened: Opened) -> None:
    """For rules of the machine that are to be permanent: the openings that logins need must be so too."""
    for entry, unit in _servers(opened):
        for opener in (each for each in finding.every(0) if each.id == opened.by(entry)):
            if not _admits(rules, entry.port) and not _is_lasting(opener):
                cause = f"SSH logins on port {entry.port} would depend on rules that are on trial, or end at a reboot"
                raise Error(f"{cause}; first protect {unit} for good, or confirm its trial")


def check_opening_kept(loaded: KernelFilter, slots: int) -> None:
    """For a filter that will enforce its rules only on these slots, given as bits. The machine's get the others."""
    if not (machine := openings.machine_above(loaded)):
        return
    opened, rules, session = Opened.read(machine.maps), Judge(machine, {}), _remote_session()
    lost = {entry.port for entry, _ in _servers(opened) if not _admits(rules.metadata, entry.port)}
    if session and not lockout.gets_in(session, rules.by_own_rules):
        lost.add(session.port)
    tunnels = {each.slot for each in (_carriers(session) if session else ()) if not _admits(rules.metadata, each.slot)}
    given_up = (slot for slot in sorted(lost | tunnels) if not slots >> slot & 1)
    for slot in (each for each in given_up if loaded.id in opened.on_slot(each)):
        client = session.client if session and slot not in tunnels else "any"
        command = f"alfwrapper protect --machine --add --port {describe(slot)} --allow {client}"
        cause = f"this would lock out SSH logins, since the machine would then close port {describe(slot)}"
        raise Error(f"{cause}; first run `{command}`, or use --force")
