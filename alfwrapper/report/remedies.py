"""The commands that would let in a client that a running filter drops."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress

from ..addresses.ports import describe
from ..addresses.prefixes import Prefix
from ..control.protect import in_force, target_names
from ..enforce import live, metadata, running
from ..enforce.judge import Judge
from ..enforce.metadata import Metadata
from ..enforce.targets.base import RunningFilter
from ..errors import Error
from ..kernel import links
from ..rules.model import DENY


def _trust_by_hand(each: RunningFilter, known: Metadata, address: Prefix, slot: int) -> Iterator[str]:
    """For rules that `protect` did not write. No live entry gets past Interface=, so they must be edited."""
    ports = str(known.section(slot).ports or "")
    lines = (one for one in known.reading.settings if (one.key, one.ports) == ("Interface", ports) and one.value)
    if (place := next((one.place for one in lines), "")) and known.origin.can_be_read_again:
        yield f"# First add the line Trust={address} after {place}."
        yield f"alfwrapper reload {shlex.quote(each.name)}"
    else:
        yield f"# The command that started {each.name}, with --trust {address} beside its --interface."


def _needs_trust(rules: Judge, address: Prefix, slot: int) -> bool:
    """An Allow= loses against a deny of the very same address."""
    known = rules.metadata
    if rules.listed(address, slot).listing != DENY:
        return False
    with suppress(Error):
        denials = known.origin.read(earlier=in_force.settings(known)).section(slot).addresses
        return any(entry.listing == DENY and address.code in entry.codes[address.version] for entry in denials)
    return True


def for_filter(each: RunningFilter, address: Prefix, slot: int, via: str) -> Iterator[str]:
    """A ban of a whole prefix stays for the others in it."""
    rules, name = Judge(each.loaded, {}), shlex.quote(each.name)
    bans, target = live.bans_around(each.loaded, address), in_force.target_of(each, rules.metadata)
    if (source := rules.metadata.origin.container) and not in_force.written_settings(each):
        target = source.container.unit  # The machine closes it, and it has no labels that rules would replace.
    is_dropped = not rules(address, slot, via).passes
    interfaces = rules.metadata.section(slot).facts.interfaces
    is_misrouted = is_dropped and via and interfaces and links.spelled_as_in(via, interfaces) not in interfaces
    if is_misrouted and not target:
        yield from _trust_by_hand(each, rules.metadata, address, slot)
        return
    if bans == [address] and (target or not is_dropped):
        yield f"alfwrapper forget {name} {address}"
    elif (bans or not target) and not is_misrouted:
        yield from [f"alfwrapper forget {name} {address}"] * (address in bans)
        yield f"alfwrapper allow {name} {address}"
        return
    if is_dropped:
        ports = rules.metadata.section(slot).ports
        own = slot
        if source and source.is_outer:  # Rules name the container's own ports.
            own = next((port.inner for port in source.container.ports or () if port.slot == slot), slot)
            ports = metadata.read(running.find(target).loaded).section(own).ports
        words = target_names.as_typed(target).split()
        # The machine's plain section is for every port, and a container's section may be all that no rule names.
        named = ports if target_names.is_unit(target) else describe(own)
        port = ["--port", str(named)] if ports or target == target_names.MACHINE else []
        flag = "--trust" if is_misrouted or _needs_trust(rules, address, slot) else "--allow"
        yield shlex.join(["alfwrapper", "protect", *words, "--add", *port, flag, str(address)])
