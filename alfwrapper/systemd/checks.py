"""Whether a unit's rules will be enforced. systemd ignores our section, so unread rules do nothing, in silence."""

from __future__ import annotations

import os
import shlex

from ..errors import Error
from ..parsing import listen
from ..parsing.ini import Line
from ..rules.model import Place, Privilege, Reads, Rule
from ..rules.table import RULES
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


def _call(line: Line) -> tuple[str, list[str]] | None:
    """An Exec line's prefixes and arguments, if what it starts is alfwrapper itself."""
    try:
        first, *words = shlex.split(line.value)
    except ValueError:
        return None
    program = first.lstrip("-+!@:")
    if os.path.basename(program).startswith("python") and words[:2] == ["-m", "alfwrapper"]:
        words = words[2:]
    elif words[:3] == ["-I", "-S", "-c"] and "alfwrapper.cli" in "".join(words[3:4]):  # As `protect` writes it.
        words = words[5:]
    elif program != "alfwrapper" and not (program.startswith(("/", "%h/")) and program.endswith("/alfwrapper")):
        return None
    split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return first[: -len(program)], split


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
        prefixes, words = _call(line) or ("", [])
        if "--name" in words[:-1]:
            del words[words.index("--name") : words.index("--name") + 2]
        if words[:2] != ["attach", "--unit"] or len(words) != 3:
            raise Error(f"{line.place}: this may attach nothing, or hide a failure; write just {hook_line(unit)}")
        if "-" in prefixes:
            raise Error(f"{line.place}: with -, a failed attach leaves the port open; remove the -")
        own = ("%n", unit.name) if is_service(unit) else ("%n", unit.name, "%N", unit.stem)
        if words[2] not in own and (is_service(unit) or words[2] != unit.service):
            raise Error(f"{line.place}: this attaches another unit's rules; write --unit %n")
        found[unit.name if words[2] in own else words[2]] = line
    return found


def has_hook(unit: Unit) -> bool:
    return unit.name in _hooks(unit)


def lender(unit: Unit) -> Unit | None:
    """The service whose rules a socket unit attaches, in place of rules of its own."""
    return _service(unit) if not is_service(unit) and unit.service in _hooks(unit) else None


def _service(unit: Unit) -> Unit | None:
    for where in (os.path.join(os.path.dirname(unit.paths[0]), unit.service), unit.service):
        try:
            return Unit(where, unit.user)
        except NoSuchUnit:
            continue
    return None


def _runs_with_rules(service: Unit) -> list[tuple[Line, list[str]]]:
    """Each ExecStart= that reads rules from a file, with its arguments up to the program."""
    calls = [(line, (_call(line) or ("", []))[1]) for line in service.values("Service", "ExecStart")]
    runs = [(line, words[: words.index("--")]) for line, words in calls if words[:1] == ["run"] and "--" in words]
    return [(line, words) for line, words in runs if "--rules" in words[:-1]]


def require_no_stray_rules(unit: Unit) -> None:
    service = _service(unit)
    if service and not _runs_with_rules(service) and not has_hook(service):
        for line in service.rule_lines()[:1]:
            fix = f"move it to {unit.name}, or add {hook_line(service)}"
            raise Error(f"{line.place}: {line.key}= does nothing in a service without a hook; {fix}")


def _service_reads_rules(unit: Unit) -> bool:
    service = _service(unit)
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
        fix = f"add {hook_line(unit)} to [{'Service' if is_service(unit) else 'Socket'}]"
        if cleared:
            raise Error(f"{cleared[-1]}: nothing attaches the rules; {fix}, after this line")
        raise Error(f"{unit.paths[0]}:1: nothing attaches the rules; {fix}")


def _require_place(unit: Unit, place: Place, why: str) -> None:
    for line in (line for line in unit.rule_lines() if not RULES[line.key].places & place):
        raise Error(f"{line.place}: {line.key}= {why}")


def _require_enforced_in_service(unit: Unit) -> None:
    runs = _runs_with_rules(unit)
    files = [unit.expand(line._replace(value=words[words.index("--rules") + 1])) for line, words in runs]
    if not has_hook(unit) and unit.name in map(os.path.basename, files):
        return
    _require_attached(unit, has_hook(unit))
    _require_place(unit, Place.CGROUP, "cannot cover a whole service; put it in a socket unit")
    hook = _hooks(unit)[unit.name]
    if not unit.user and "+" not in (_call(hook) or ("", []))[0] and unit.values("Service", "User", "DynamicUser"):
        raise Error(f"{hook.place}: the hook needs root; write {hook_line(unit)}, with the plus")


def require_enforced(unit: Unit) -> None:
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
    is_read_by_service = not has_hook(unit) and _service_reads_rules(unit)
    _require_attached(unit, has_hook(unit) or is_read_by_service)
    if not is_read_by_service:
        _require_place(unit, Place.SOCKET, f"cannot be enforced on a socket; put it in {unit.service}, with a hook")
