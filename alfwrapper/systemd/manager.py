"""What systemd says of a unit, and the sockets that it holds for it."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from ..addresses import listen
from ..errors import Error
from ..kernel import cgroups, listening, sockets
from ..kernel.processes import TRACE_FIX
from . import companion, tools
from .origin import Origin
from .units import Unit

_RUNNING = ("active", "activating", "reloading")
_DEPENDENTS = ("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf")
_PROPERTIES = (
    "Id,LoadState,ActiveState,UnitFileState,FragmentPath,DropInPaths,Listen,Accept,Triggers,TriggeredBy,"
    "Conflicts,ConflictedBy,MainPID,ControlGroup,Result,NRestarts,SubState,InvocationID,Slice,Requires,After,"
    "PrivateNetwork,NetworkNamespacePath,Job,Names"
)


class SystemctlFailed(Error):
    pass


class UnknownUnit(Error):
    pass


def is_user() -> bool:
    return os.geteuid() != 0


def systemctl(*arguments: str, user: bool | None = None) -> str:
    user = is_user() if user is None else user
    try:
        done = tools.run("systemctl", "--no-ask-password", "--user" if user else "--system", *arguments)
    except FileNotFoundError:
        raise Error("there is no systemctl here; without systemd, use `alfwrapper run --listen`") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0].rstrip(".")
        hint = "; in a system unit, write ExecStartPost=+alfwrapper, with the plus" if user else ""
        raise SystemctlFailed(f"`systemctl {' '.join(arguments)}` failed: {cause}{hint}")
    return done.stdout


def _words(text: str) -> list[str]:
    """systemctl quotes names and paths with special characters, as for a shell."""
    import shlex

    return shlex.split(text)


def show(names: list[str], *properties: str) -> list[dict[str, str]]:
    """Some properties of each unit, also of one that does not exist."""
    blocks = systemctl("show", "-p", ",".join(properties), "--", *names).split("\n\n")
    return [dict(line.split("=", 1) for line in block.splitlines()) for block in blocks]


def start_in_turn(*groups: list[str]) -> None:
    for group in filter(None, groups):
        systemctl("start", "--", *group)


def running_dependents(names: list[str]) -> list[str]:
    """The other running units that systemd stops together with these. A companion is left to its service."""
    states: dict[str, str] = {}
    latest = names
    while latest:
        units = show(latest, "ActiveState", *_DEPENDENTS)
        states.update((name, unit["ActiveState"]) for name, unit in zip(latest, units))
        dependents = {name for unit in units for key in _DEPENDENTS for name in _words(unit.get(key, ""))}
        latest = sorted(name for name in dependents - states.keys() if not companion.is_one(name))
    return [name for name, state in states.items() if name not in names and state in _RUNNING]


def units_with_jobs() -> dict[str, bool]:
    """The units that systemd is starting, stopping or reloading (True), or is about to (False)."""
    rows = map(str.split, systemctl("list-jobs", "--full", "--plain", "--no-legend").splitlines())
    return {name: state == "running" for _, name, _, state in rows}


class UnitProperties:
    """A unit as the manager has loaded it. It asks each question once, so make another to see a change."""

    def __init__(self, name: str, shown: str = "") -> None:
        """`shown` is what systemctl has said of it already."""
        self._values: dict[str, list[str]] = {}
        self._unit: Unit | None = None
        for line in (shown or systemctl("show", "-p", _PROPERTIES, "--", name)).splitlines():
            key, _, value = line.partition("=")
            self._values.setdefault(key, []).append(value)
        if (state := self.value("LoadState")) != "loaded":
            kind = UnknownUnit if state == "not-found" else Error
            raise kind(f"{name}: systemd says it is {state}; see `systemctl status {name}`")
        self.name = self._values["Id"][0]
        self.triggers = self.words("TriggeredBy")
        self.enabled = self.value("UnitFileState") == "enabled"
        self.active = self.value("ActiveState") in _RUNNING
        # Between two automatic restarts a service counts as activating, although nothing of it runs.
        is_down = self.value("ActiveState") in ("inactive", "failed") or "auto-restart" in self.value("SubState")
        self.is_running = not is_down

    def value(self, key: str) -> str:
        """One of _PROPERTIES. It is empty if this kind of unit has no such property."""
        return " ".join(self._values.get(key, ()))

    def words(self, key: str) -> list[str]:
        return _words(self.value(key))

    def origin(self) -> Origin:
        return Origin([], unit=self.name, unit_files=(self.value("FragmentPath"), *self.words("DropInPaths")))

    def read(self) -> Unit:
        self._unit = self._unit or self.origin().read_unit()
        return self._unit

    def cgroup(self) -> str:
        """Empty for a unit that has no processes, unless its companion has made a cgroup for a start."""
        if name := self.value("ControlGroup"):
            return path if os.path.isdir(path := cgroups.folder_of(name)) else ""
        path = os.path.realpath(companion.link_for(self.name))
        return path if cgroups.is_below_root(path) else ""

    def has_ip_socket(self) -> bool:
        lines = (line for line in self._values.get("Listen", ()) if not line.startswith(("/", "@", "vsock")))
        return any(line.endswith(("(Stream)", "(Datagram)")) for line in lines)

    @cached_property
    def socket_units(self) -> list[UnitProperties]:
        """Those that pass IP sockets to a service. Their sockets belong to their own cgroups, not to the service's."""
        found = (UnitProperties(name) for name in self.triggers if name.endswith(".socket"))
        return [unit for unit in found if unit.has_ip_socket()]

    def addresses(self) -> list[listen.Listen]:
        found = []
        for line in self._values.get("Listen", []):
            text, _, kind = line.rpartition(" (")
            try:
                found.append(listen.from_unit(kind.rstrip(")"), text))
            except ValueError as error:
                raise Error(f"{self.name}: {line}: {error}") from None
        if not any(found):
            raise Error(f"{self.name} has no IP socket to filter; add ListenStream= or ListenDatagram= with a port")
        return [address for address in found if address]


def find(name: str) -> UnitProperties | None:
    """None unless systemd can load this unit."""
    with suppress(Error):
        return UnitProperties(name)
    return None


def every_unit() -> Iterator[UnitProperties]:
    """The services and socket units that systemd has loaded from a file."""
    for shown in systemctl("show", "--all", "-p", _PROPERTIES, "--", "*.service", "*.socket", user=False).split("\n\n"):
        with suppress(Error):
            if shown and (unit := UnitProperties("", shown)).value("FragmentPath"):
                yield unit


def _manager_sockets() -> list[socket.socket]:
    pid = 1
    if is_user():
        asked = ("show", "--value", "-p", "MainPID", f"user@{os.geteuid()}.service")
        pid = int(os.environ.get("MANAGERPID") or systemctl(*asked, user=False))
    taken = []
    try:
        for fd in sockets.open_in(pid).values():
            try:
                sock = sockets.take(pid, fd)
            except PermissionError:
                raise
            except OSError:
                continue  # Closed meanwhile.
            if sockets.is_ip(sock) and not sockets.is_connection(sock):
                taken.append(sock)
            else:
                sock.close()
    except PermissionError:
        fix = "start the service with `alfwrapper run --rules UNIT-FILE -- PROGRAM` instead" if is_user() else TRACE_FIX
        passing = "set PassFileDescriptorsToExec=yes (systemd 256 and later)"
        raise Error(f"systemd's sockets are out of reach; {passing}, or {fix}") from None
    return taken


def _serves(sock: socket.socket, address: listen.Listen) -> bool:
    with suppress(OSError):
        actual, wanted = sockets.endpoint(sock), address.endpoint
        return (actual.tcp, actual.port, actual.packed) == (wanted.tcp, wanted.port, wanted.packed)
    return False


def unit_sockets(unit: UnitProperties, anywhere: bool = False) -> list[socket.socket]:
    """Exactly one socket for each of the unit's addresses. `anywhere` also looks in other network namespaces."""
    addresses = unit.addresses()
    count = 0 if anywhere else listening.passed_count()
    if count:
        return listening.passed(range(listening.FIRST_FD, listening.FIRST_FD + count))
    candidates = [sock for sock in _manager_sockets() if anywhere or sockets.in_this_namespace(sock)]
    found = []
    for address in dict.fromkeys(addresses):
        where, matches = address.endpoint, [sock for sock in candidates if _serves(sock, address)]
        if len(matches) < addresses.count(address):
            raise Error(f"{unit.name}: systemd holds no socket on {where} in this network namespace; start the unit")
        if len(matches) > addresses.count(address) and not anywhere:
            fix = "set PassFileDescriptorsToExec=yes (systemd 256 and later), or filter with `alfwrapper run`"
            raise Error(f"{unit.name}: another unit also listens on {where}, and the two cannot be told apart; {fix}")
        found += matches
    return found


def verify(unit: UnitProperties) -> None:
    for sock in unit_sockets(unit, anywhere=True):
        if not sockets.is_filtered(sock):
            raise Error(
                f"{sockets.endpoint(sock)} of {unit.name} has no filter; see `alfwrapper check --unit {unit.name}`"
            )
