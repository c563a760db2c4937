"""Keeps the machine's filter told which sockets it may leave to the other filters of root.

An opening is made after its filter is at work, and is narrowed before that filter is. So a command that is killed
can leave a port closed, but never open. The caller holds the lock.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ..addresses.ports import SLOTS
from ..bpf import finding, layouts, membership
from ..bpf.kernel_filter import KernelFilter
from ..bpf.opened import EVERY_SLOT, Opened, Opening, key_of
from ..errors import Error
from ..kernel import bpf
from ..systemd.origin import OPENS_NOTHING
from . import metadata
from .metadata import Metadata
from .targets.base import Job, Survey

# What runs in these units belongs to the users, not to the service. A login leaves its unit only with logind's help.
_RUN_JOBS = ("cron", "crond", "cronie", "anacron", "atd", "user", "getty", "serial-getty")
LOGIN_SERVERS = ("ssh", "sshd", "dropbear", "tinysshd")


def stem(unit: str) -> str:
    return os.path.basename(unit).removesuffix(".service").removesuffix(".socket").partition("@")[0]


def can_open(unit: str) -> bool:
    """Whether rules on this unit would take the place of the machine's."""
    return stem(unit) not in _RUN_JOBS


def enforced_slots(known: Metadata) -> int:
    """As bits: the ports for which these rules take the place of the machine's."""
    if not can_open(known.unit) or any(key == OPENS_NOTHING for key, _ in known.origin.flags):
        return 0
    slots = 0
    for section in known.sections:
        spans = section.ports.spans if section.ports else [(0, SLOTS)]
        covered = sum((1 << stop) - (1 << start) for start, stop in spans)
        slots = slots | covered if section.filters_incoming and not section.facts.dry_run else slots & ~covered
    return slots


def _filtered_cookies(loaded: KernelFilter, survey: Survey) -> set[int]:
    """A filter lists a socket before it is on it, and `attach` may have been killed in between."""
    cookies = {*loaded.label.cookies, *(membership.read(loaded["sockets"]) if "sockets" in loaded else ())}
    return {each for each in cookies if each not in survey.listeners or loaded.fits(survey.listeners[each])}


def _of_filter(loaded: KernelFilter, survey: Survey) -> dict[int, Opening]:
    if loaded.owner or loaded.is_machine or not (loaded.attachments or loaded.label.cookies):
        return {}
    try:
        known = metadata.read(loaded)
    except Error:
        return {}
    opening = Opening(loaded.id, enforced_slots(known))
    found = {cookie | layouts.BY_COOKIE: opening for cookie in _filtered_cookies(loaded, survey)}
    for attachment in (each for each in loaded.attachments if each.is_whole and not each.guard):
        exempt = int.from_bytes(bytes(loaded.first("exempt", layouts.Exempt).word), "little")
        found[attachment.id] = Opening(loaded.id, opening.slots & ~exempt, stem(known.unit) in LOGIN_SERVERS)
    return found


def planned() -> Opened:
    """What the machine's filter opens, or would open."""
    survey, found = Survey(), dict[int, Opening]()
    for loaded in finding.every(0):
        found.update({key: each for key, each in _of_filter(loaded, survey).items() if _wins(each, found.get(key))})
    return Opened(found)


def openers(opened: Opened) -> list[KernelFilter]:
    numbers = {each.filter for each in opened.openings.values() if each.slots}
    return [loaded for loaded in finding.every(0) if loaded.id in numbers]


def _wins(new: Opening, old: Opening | None) -> bool:
    """A cgroup can have two filters. A packet must pass both, so either one's opening is safe."""
    return not old or old.filter == new.filter or bool(new.slots) or not old.slots


def _put(machine: KernelFilter, number: int, opening: Opening) -> None:
    key = key_of(number)
    extent = {0: layouts.NO_PORTS, EVERY_SLOT: layouts.ALL_PORTS}.get(opening.slots, layouts.SOME_PORTS)
    if extent == layouts.SOME_PORTS:
        machine["open_slots"].put(key, opening.slots.to_bytes(SLOTS // 8, "little"))
    machine["openings"].put(key, bytes(layouts.Opening(opening.filter, extent, opening.only_root)))
    if extent != layouts.SOME_PORTS:
        machine["open_slots"].delete(key)


def _set_trust(machine: KernelFilter, number: int, loaded: KernelFilter | None) -> None:
    """Each write waits for the kernel, so only those filters are listed that trust anyone."""
    present = machine["trusting"].get(key := key_of(number))
    if loaded and {"Trust", "TrustInterface"} & metadata.read(loaded).rule_keys:
        if present != loaded["table"].id.to_bytes(4, "little"):
            machine["trusting"].put(key, loaded["table"].fd.to_bytes(4, "little"))
    elif present:
        machine["trusting"].delete(key)


def _remove(machine: KernelFilter, numbers: Iterable[int]) -> None:
    for number in numbers:
        machine["openings"].delete(key_of(number))
        machine["open_slots"].delete(key_of(number))
        _set_trust(machine, number, None)


def _is_loaded(filter_id: int) -> bool:
    with suppress(FileNotFoundError):
        return bool(bpf.Map.by_id(filter_id))
    return False


def _publish(machine: KernelFilter, loaded: KernelFilter) -> None:
    """The kernel never uses the id of a cgroup or a cookie again, so an opening that is left over only takes room."""
    present = Opened.read(machine.maps).openings
    wanted = _of_filter(loaded, Survey())
    gone = [key for key, each in present.items() if key not in wanted and each.filter == loaded.id]
    _remove(machine, [*gone, *(key for key, each in present.items() if not _is_loaded(each.filter))])
    for key, opening in wanted.items():
        if _wins(opening, present.get(key)):
            _set_trust(machine, key, loaded)
            _put(machine, key, opening)


def publish_all(machine: KernelFilter) -> None:
    wanted = planned().openings
    _remove(machine, Opened.read(machine.maps).openings.keys() - wanted.keys())
    keys: dict[int, list[int]] = {}
    for key, opening in wanted.items():
        keys.setdefault(opening.filter, []).append(key)
    for loaded in finding.every(0):
        for key in keys.get(loaded.id, ()):
            _set_trust(machine, key, loaded)
            _put(machine, key, wanted[key])


def machine_above(loaded: KernelFilter) -> KernelFilter | None:
    return None if loaded.owner or loaded.is_machine else finding.machine()


def publish(loaded: KernelFilter) -> None:
    if machine := machine_above(loaded):
        _publish(machine, loaded)


def withdraw(loaded: KernelFilter) -> None:
    if machine := machine_above(loaded):
        _remove(machine, [key for key, each in Opened.read(machine.maps).openings.items() if each.filter == loaded.id])


@contextmanager
def changing(loaded: KernelFilter, job: Job) -> Iterator[None]:
    """Inside the block, only what both the filter's rules and the job's enforce is open."""
    if not (machine := machine_above(loaded)):
        yield
        return
    slots = enforced_slots(metadata.of(*job))
    for key, opening in Opened.read(machine.maps).openings.items():
        if opening.filter == loaded.id and opening.slots & ~slots:
            _put(machine, key, opening._replace(slots=opening.slots & slots))
    try:
        yield
    finally:
        _publish(machine, loaded)
