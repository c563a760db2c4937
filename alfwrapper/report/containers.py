"""The part of `audit` that is about containers, and about the listeners in other network namespaces."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ..addresses import prefixes
from ..addresses.ports import UDP
from ..containers.model import HOST, PREFIX, SHARED, Container, Inspected, Published
from ..containers.rules import IMPLIED
from ..control.containers import filtering, gate, rules_file, runtimes, switching
from ..enforce import running
from ..enforce.judge import Judge
from ..enforce.metadata import Metadata
from ..errors import Error, collected_warnings, warn
from ..kernel import cgroups, diag, neighbours, privileges, processes
from ..kernel.sockets import Endpoint
from ..rules.table import RULES
from ..systemd import kept_files
from .inventory import CLOSED, DRY_RUN, EPHEMERAL, FILTERED, LOOPBACK, OPEN, Coverage, Inventory, Row, is_loopback

_PORT_HOLDERS = ("docker-proxy", "dockerd", "conmon")
_WORST_FIRST = (OPEN, DRY_RUN)


def _worst(found: list[Coverage]) -> Coverage:
    return min(found, key=lambda each: ((*_WORST_FIRST, each.state).index(each.state), not each.is_wide))


def misnamed(targets: list[str], names: list[str]) -> Iterator[str]:
    """Rules may wait for a container, but those under the name of a compose file's service would wait for ever."""
    for wanted in (each.removeprefix(PREFIX) for each in targets if each.startswith(PREFIX)):
        for name in () if wanted in names else names:
            if re.fullmatch(rf".+[-_]{re.escape(wanted)}[-_][0-9]+", name) and PREFIX + name not in targets:
                yield f"no container is named {wanted}, so its rules do not hold for {name}; give them to that name"


def _rootless() -> Iterator[str]:
    """Their ports are sockets of this machine, so its rules hold for them."""
    found = sorted(set(runtimes.rootless()))
    if found and not filtering.is_machine_closed():
        fix = "run it as root, or keep its ports closed with `alfwrapper protect --machine`"
        for user, name in found:
            what = f"the rootless container {name}" if name else "the rootless Docker"
            yield f"{what} of {privileges.user_name(user)} gets no rules, also not from labels; {fix}"


class Containers:
    def __init__(self, unchecked: list[str]) -> None:
        self.problems: list[str] = []
        self._found: list[Inspected] = []
        self._filters: dict[int, tuple[str, Metadata, list[list[int]]]] = {}  # By the id of each cgroup under them.
        for each in running.own():
            with suppress(Error):
                if each.cgroup and (judge := Judge(each.loaded)).metadata.unit.startswith(PREFIX):
                    open_to = [judge.open_to_strangers(number) for number in range(len(judge.metadata.sections))]
                    self._filters.update(dict.fromkeys(cgroups.ids(each.cgroup), (each.name, judge.metadata, open_to)))
        try:
            for runtime in runtimes.present(may_start=False):
                self._found += (found_here := list(runtime.every()))
                if found_here and (obstacle := runtimes.obstacle(runtime)):
                    self.problems.append(obstacle)
                if runtime.name == runtimes.DOCKER and (path := runtimes.DockerService.now().cgroup):
                    fix = "run `alfwrapper protect --containers`"
                    self.problems += (
                        f"Docker's {e.endpoint} is closed by mistake; {fix}" for e in gate.closed_sockets(path)
                    )
        except Error as error:
            unchecked.append(f"containers: {error}")
        for found in self._found:
            if problem := self._problem(found):
                self.problems.append(f"the container {found.container.name}: {problem}")
        self.problems += misnamed(kept_files.targets(), [each.container.name for each in self._found])
        self.problems += _rootless()
        self._names = {n: each.container.name for each in self._found for n in cgroups.ids(filtering.cgroup_of(each))}

    def _problem(self, found: Inspected) -> str:
        container, origin = found.container, filtering.origin_of(found.container)
        try:
            if not origin.settings():
                return "" if not found.pid else container.obstacle or self._outdated(found)
            with collected_warnings():
                origin.read()
            rules_file.require_no_opening(container.unit)
        except Error as error:
            return str(error)
        is_filtered = not found.pid or self._inner(found)
        if not (switching.is_on(container.runtime) and is_filtered):
            return "nothing enforces its rules; run `alfwrapper protect --containers`"
        return self._outdated(found)

    @staticmethod
    def _outdated(found: Inspected) -> str:
        cause = "its name, its networks or the machine's rules have changed since it was filtered"
        return "" if filtering.is_in_line(found) else f"{cause}; run `alfwrapper protect --containers`"

    def _inner(self, found: Inspected) -> int:
        """The id of its cgroup, if that has a filter."""
        with suppress(OSError):
            return number if (number := os.stat(filtering.cgroup_of(found)).st_ino) in self._filters else 0
        return 0

    def _by_cgroup(self, number: int, slot: int) -> Coverage:
        if number not in self._filters or not (section := self._filters[number][1].section(slot)).filters_incoming:
            return Coverage(OPEN)
        name, known, open_to = self._filters[number]
        admits = bool(open_to[known.section_number(slot)])
        written = (each for each in known.reading.settings if each.place != IMPLIED and not RULES[each.key].is_outgoing)
        if not admits and not any(each.ports == str(section.ports or "") for each in written):
            return Coverage(CLOSED, name)
        return Coverage(DRY_RUN if section.facts.dry_run else FILTERED, name, is_wide=admits)

    def _coverage(self, entry: diag.Entry, inventory: Inventory) -> Coverage:
        """Call it in the listener's namespace, which may have filters of its own."""
        ours = Coverage(OPEN) if inventory.is_tunnel(entry) else self._by_cgroup(entry.cgroup, entry.slot)
        if ours.state in (FILTERED, CLOSED) and not inventory.is_ephemeral(entry):
            return ours
        return ours if (theirs := inventory.coverage(entry)).state == OPEN else theirs

    def _behind(self, found: Inspected) -> Iterator[tuple[Published, Coverage, str]]:
        """The listener may be that of another container in the same network, and the port then has that one's name."""
        with processes.network_of(found.pid):
            inventory = Inventory()
            for port in found.container.entrances:
                heard = (each for each in inventory.listeners if each.slot == port.inner)
                names = {self._coverage(each, inventory): self._names.get(each.cgroup, "") for each in heard}
                states = [each for each in names if each.state not in (LOOPBACK, EPHEMERAL)]
                worst = _worst(states or [self._by_cgroup(self._inner(found), port.inner)])
                yield port, worst, names.get(worst) or found.container.name

    def _direct(self, translated: set[tuple[str, str]]) -> Iterator[Row]:
        """`translated` are the addresses and ports that have a row already."""
        ways = neighbours.Ways()
        for path in neighbours.others():
            rows = []
            with suppress(OSError):
                if addresses := ways.addresses_in(path):
                    with processes.network_at(path):
                        inventory = Inventory()
                        rows = [(entry, self._coverage(entry, inventory)) for entry in inventory.listeners]
            for entry, coverage in (row for row in rows if row[1].state not in (LOOPBACK, EPHEMERAL)):
                shown, name = coverage._replace(note="in another network namespace"), self._names.get(entry.cgroup, "")
                for host in addresses:
                    if _hears(entry, host) and (host, str(entry.port)) not in translated:
                        yield Row(str(Endpoint(entry.endpoint.tcp, host, entry.port)), shown, container=name)

    def amended(self, rows: list[Row]) -> list[Row]:
        """A published port's row takes the place of those for its translation, and for the runtime's socket on it."""
        translated = {(row.to_host, row.to_port) for row in rows if row.coverage.state != LOOPBACK}
        published = []
        for found in (each for each in self._found if each.pid and each.container.network not in (HOST, SHARED)):
            for port, coverage, name in list(self._behind(found)):
                held = [row for row in rows if row.address == port.address and row.process in _PORT_HOLDERS]
                rows = [row for row in rows if row not in held and not _translates(row, port, found.container)]
                proxies = [Coverage(row.coverage.state) for row in held if row.process == "docker-proxy"]
                coverage = _worst([coverage, *proxies])._replace(note=f"published for port {port.inner % UDP}")
                if is_loopback(prefixes.parse_address(port.host)):
                    coverage = coverage._replace(state=LOOPBACK)
                published.append(Row(port.address, coverage, container=name))
        return [*rows, *published, *self._direct(translated)]


def _translates(row: Row, port: Published, container: Container) -> bool:
    if row.address not in (port.address, port._replace(host="*").address) or row.to_port != str(port.inner % UDP):
        return False
    target = prefixes.parse_address(row.to_host)
    return any(prefixes.parse_prefixes(subnet.prefix, warn)[0].covers(target) for subnet in container.subnets)


def _hears(entry: diag.Entry, host: str) -> bool:
    """An IPv6 socket on no address counts as hearing IPv4 too."""
    if any(entry.local):
        return prefixes.from_packed(entry.local) == prefixes.parse_address(host)
    return ":" in entry.endpoint.host or ":" not in host
