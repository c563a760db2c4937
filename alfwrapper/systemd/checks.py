"""Whether a unit's rules will be enforced. systemd ignores our section, so unread rules do nothing, in silence."""

from __future__ import annotations

import os
from contextlib import suppress

from ..addresses import listen
from ..errors import Error
from ..files.ini import Line
from ..rules.model import Place, Privilege, Reads, Rule
from ..rules.table import RULES
from . import calls, companion
from .units import LISTEN_KEYS, NoSuchUnit, Unit

_HOOK = "ExecStartPost=+alfwrapper attach --unit %n"


def is_late_for_a_connection(rule: Rule) -> bool:
    """Of a connection that is past its handshake, only the peer's address can be judged."""
    return rule.reads != Reads.ADDRESS


def is_late_for_a_service(rule: Rule) -> bool:
    """What hears other ports ends with the service, so nobody could start a stopped one."""
    return rule.keeper and rule.privilege == Privilege.NET_ADMIN


def addresses(unit: Unit) -> list[listen.Listen]:
    found = []
    for line in unit.values("Socket", *LISTEN_KEYS):
        try:
            found.append(listen.from_unit(line.key.removeprefix("Listen"), unit.expand(line)))
        except ValueError as error:
            raise Error(f"{line.place}: {line.key}={line.value}: {error}") from None
    return [address for address in found if address]


def own_slots(unit: Unit) -> set[int] | None:
    """The ports of a socket unit that has rules of its own. A template's sections may be for its other instances."""
    if is_service(unit) or "@" in unit.name or not unit.has_our_section:
        return None
    with suppress(Error):  # require_enforced() reports it.
        return {address.endpoint.slot for address in addresses(unit)} or None
    return None


def hook_line(unit: Unit) -> str:
    return f"{_hook_key(unit)}=+alfwrapper attach --unit %n"


def _hook_key(unit: Unit) -> str:
    return "ExecStartPre" if is_service(unit) else "ExecStartPost"


def is_service(unit: Unit) -> bool:
    return unit.name.endswith(".service")


def _hooks(unit: Unit) -> dict[str, Line]:
    """The lines that attach rules when a unit starts, by the unit whose rules they attach."""
    lines = unit.values("Service" if is_service(unit) else "Socket", _hook_key(unit))
    found = {}
    for line in (each for each in lines if "alfwrapper" in each.value and " attach " in each.value):
        if "--verify" in line.value:
            continue
        call = calls.parse(line)
        words = list(call.words)
        if "--name" in words[:-1]:
            del words[words.index("--name") : words.index("--name") + 2]
        if words[:2] != ["attach", "--unit"] or len(words) != 3:
            raise Error(f"{line.place}: this may attach nothing, or hide a failure; write just {hook_line(unit)}")
        if "-" in call.prefixes:
            raise Error(f"{line.place}: with -, a failed attach leaves the port open; remove the -")
        own = ("%n", unit.name) if is_service(unit) else ("%n", unit.name, "%N", unit.stem)
        if words[2] not in own and (is_service(unit) or words[2] != unit.service):
            raise Error(f"{line.place}: this attaches another unit's rules; write --unit %n")
        found[unit.name if words[2] in own else words[2]] = line
    return found


def has_hook(unit: Unit) -> bool:
    return unit.name in _hooks(unit)


def attaches_rules(unit: Unit) -> bool:
    """Whether its own rules are attached when it starts: by its companion, or by a hook."""
    return companion.is_required_by(unit) or has_hook(unit)


def chosen_name(unit: Unit) -> str:
    """The name that a unit's hook gives its filter, if any."""
    return calls.parse(_hooks(unit)[unit.name]).value("--name") if has_hook(unit) else ""


def lender(unit: Unit) -> Unit | None:
    """The service whose rules a socket unit attaches, in place of rules of its own."""
    return service_of(unit) if not is_service(unit) and unit.service in _hooks(unit) else None


def service_of(unit: Unit) -> Unit | None:
    return _beside(unit, unit.service)


def started_by(unit: Unit) -> Unit | None:
    """A service itself, or the service of a socket unit."""
    return unit if is_service(unit) else service_of(unit)


def _beside(unit: Unit, name: str) -> Unit | None:
    """Another unit: in the same folder, or else an installed one."""
    for where in (os.path.join(os.path.dirname(unit.paths[0]), name), name):
        try:
            return Unit(where, unit.user)
        except NoSuchUnit:
            continue
    return None


def _runs_with_rules(service: Unit) -> list[tuple[Line, list[str]]]:
    """Each ExecStart= that reads rules from a file, with its arguments up to the program."""
    starts = [(line, list(calls.parse(line).words)) for line in service.values("Service", "ExecStart")]
    runs = [(line, words[: words.index("--")]) for line, words in starts if words[:1] == ["run"] and "--" in words]
    return [(line, words) for line, words in runs if "--rules" in words[:-1]]


def require_no_stray_rules(unit: Unit) -> None:
    service = service_of(unit)
    if service and not _runs_with_rules(service) and not attaches_rules(service):
        for line in service.rule_lines()[:1]:
            fix = f"move it to {unit.name}, or add {companion.ADVICE} to [Unit]"
            raise Error(f"{line.place}: {line.key}= does nothing in a service that does not attach it; {fix}")


def service_reads_rules(unit: Unit) -> bool:
    service = service_of(unit)
    if service is None:
        return False
    for line, words in _runs_with_rules(service):
        folder, name = os.path.split(service.expand(line._replace(value=words[words.index("--rules") + 1])))
        beside = os.path.realpath(folder) == os.path.realpath(os.path.dirname(unit.paths[0]))
        if name != unit.name or not (beside or folder.endswith(("/systemd/system", "/systemd/user"))):
            raise Error(f"{line.place}: this reads other rules than those of {unit.name}; give that unit's own path")
        if words.count("--rules") > 1 or {"--listen", *(rule.flag for rule in RULES.values())}.intersection(words):
            raise Error(f"{line.place}: flags here would change the unit's rules; move them to {unit.name}")
        is_late = is_late_for_a_connection if unit.accepts else is_late_for_a_service
        for rule in (rule for rule in unit.rule_lines() if is_late(RULES[rule.key])):
            raise Error(f"{rule.place}: the service starts too late for {rule.key}=; add {_HOOK} instead")
        return True
    return False


def _require_attached(unit: Unit, is_attached: bool) -> None:
    if not is_attached:
        cleared = [line.place for line in unit.lines if line.key == _hook_key(unit) and not line.value]
        place = cleared[-1] if cleared else f"{unit.paths[0]}:1"
        if is_service(unit):
            fix = f"add {companion.ADVICE} to [Unit]"
        else:
            fix = f"add {hook_line(unit)} to [Socket]{', after this line' if cleared else ''}"
        raise Error(f"{place}: nothing attaches the rules; {fix}")


def _require_place(unit: Unit, place: Place, why: str) -> None:
    for line in (line for line in unit.rule_lines() if not RULES[line.key].places & place):
        raise Error(f"{line.place}: {line.key}= {why}")


def require_rules_before_connection(service: Unit, socket: Unit) -> None:
    """With Accept=yes, a service starts with a client that is already connected."""
    if socket.accepts and not socket.rule_lines():
        for line in service.rule_lines():
            if not RULES[line.key].is_outgoing and line.key != "DryRun":
                cause = f"{socket.name} has Accept=yes, so the service starts too late for {line.key}="
                raise Error(f"{line.place}: {cause}; move it to the socket unit, with {_HOOK}")


def require_no_accepting_socket(service: Unit) -> None:
    """For the socket unit of a template's name, as far as the files show it."""
    name = f"{service.name.partition('@')[0]}.socket"
    if "@" in service.name and (socket := _beside(service, name)):
        require_rules_before_connection(service, socket)


def has_late_commands(service: Unit) -> bool:
    """Once the last process of a service that stays active has ended, systemd runs these in a new cgroup."""
    keys = ("ExecReload", "ExecStop", "ExecStopPost")
    return service.is_on("Service", "RemainAfterExit") and any(service.values("Service", key) for key in keys)


def _require_enforced_in_service(unit: Unit) -> None:
    runs = _runs_with_rules(unit)
    files = [unit.expand(line._replace(value=words[words.index("--rules") + 1])) for line, words in runs]
    if not attaches_rules(unit) and unit.name in map(os.path.basename, files):
        return
    _require_attached(unit, attaches_rules(unit))
    _require_place(unit, Place.CGROUP, "cannot cover a whole service; put it in a socket unit")
    require_no_accepting_socket(unit)
    if companion.is_required_by(unit):
        companion.require_reachable_network(unit)
    hook, needs_plus = _hooks(unit).get(unit.name), not unit.user and unit.values("Service", "User", "DynamicUser")
    if hook and needs_plus and "+" not in calls.parse(hook).prefixes:
        fix = f"remove it, and add {companion.ADVICE} to [Unit]"
        raise Error(f"{hook.place}: the hook works only as root, with the plus; {fix}")


def require_enforced(unit: Unit) -> None:
    unit.require_valid_syntax()
    if started := started_by(unit):
        started.require_valid_syntax()
        companion.require_startable(started)
    if service := (unit if is_service(unit) else lender(unit)):
        _require_enforced_in_service(service)
        for line in () if service is unit else unit.rule_lines()[:1]:
            raise Error(f"{line.place}: this socket takes the rules of {service.name}; move {line.key}= there")
        return
    first = f"{unit.paths[0]}:1"
    if not addresses(unit):
        raise Error(f"{first}: no IP socket to filter; add ListenStream= or ListenDatagram= with a port")
    for line in unit.values("Socket", "SocketProtocol")[-1:]:
        raise Error(f"{line.place}: only plain TCP and UDP can be filtered; remove SocketProtocol=")
    require_no_stray_rules(unit)
    is_read_by_service = not has_hook(unit) and service_reads_rules(unit)
    _require_attached(unit, attaches_rules(unit) or is_read_by_service)
    if not is_read_by_service:
        _require_place(unit, Place.SOCKET, f"cannot be enforced on a socket; put it in {unit.service}")
