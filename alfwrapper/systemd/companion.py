"""How a service asks for its companion: the instance of alfwrapper@.service that filters it before it starts."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..errors import Error
from ..files.ini import Line
from ..rules.table import RULES
from .units import NoSuchUnit, Unit

TEMPLATE, CLEANUP_TEMPLATE = "alfwrapper@.service", "alfwrapper-cleanup@.service"
_SPELLING = "alfwrapper@%n.service"
DEPENDENCY = f"Requires={_SPELLING}\nAfter={_SPELLING}\n"
# A start can skip its dependencies, as Debian's `service` command does during boot. It cannot skip an assertion.
ASSERTION = "AssertPathExists=%t/alfwrapper/filtered/%n\n"
ADVICE = f"Requires={_SPELLING} and After={_SPELLING}, with {ASSERTION.strip()},"
_MAX_NAME = 255  # systemd ignores a dependency whose name is longer.


def name_for(service: str) -> str:
    return _SPELLING.replace("%n", service)


def cleanup_for(service: str) -> str:
    return CLEANUP_TEMPLATE.replace("@", f"@{service}")


def is_one(name: str) -> bool:
    return name.startswith("alfwrapper@")


def is_one_or_its_cleanup(name: str) -> bool:
    return name.startswith(("alfwrapper@", "alfwrapper-cleanup@"))


def link_for(service: str) -> str:
    """A link to the service's filtered cgroup. It leads nowhere once systemd has removed that cgroup."""
    runtime = "/run" if os.geteuid() == 0 else os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    return f"{runtime}/alfwrapper/filtered/{service}"


def remove_link(service: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(link_for(service))


def _with_name(unit: Unit, text: str) -> str:
    return re.sub("%[nNpi]", lambda specifier: unit.specifier(specifier[0]), text)


def _mentions(unit: Unit) -> dict[str, Line]:
    """The lines that name a companion, by their key. systemd never clears a dependency, so all of them count."""
    found = {}
    for line in (each for each in unit.lines if each.section == "Unit" and each.key != "Description"):
        for word in filter(is_one, line.value.split()):
            if not unit.name.endswith(".service"):
                fix = "write ExecStartPost=+alfwrapper attach --unit %n in [Socket] instead"
                raise Error(f"{line.place}: {TEMPLATE} is for services; {fix}")
            if _with_name(unit, word) != name_for(unit.name):
                raise Error(f"{line.place}: {word} does not attach this unit's rules; write {_SPELLING}")
            found[line.key] = line
    return found


def is_required_by(unit: Unit) -> bool:
    """Raises Error if the unit names its companion in a way that could start it unfiltered."""
    lines = _mentions(unit)
    for line in (lines[key] for key in ("BindsTo", "Requisite") if key in lines):
        raise Error(f"{line.place}: {TEMPLATE} never stays active; name it only in Requires= and After=")
    for line in lines.values():
        if "Requires" not in lines:
            raise Error(f"{line.place}: the service would start without its filter; add Requires={_SPELLING}")
        if "After" not in lines:
            raise Error(f"{line.place}: the service would start before its filter is on; add After={_SPELLING}")
        if len(name_for(unit.name)) > _MAX_NAME:
            raise Error(f"{line.place}: the unit's name is too long to be a part of another; shorten it")
    return bool(lines)


def _assertions(unit: Unit) -> list[Line]:
    return [line for line in unit.values("Unit", "AssertPathExists") if "alfwrapper/filtered" in line.value]


def can_be_skipped(unit: Unit) -> bool:
    """Whether a service has a companion, but lacks the assertion that it has run."""
    return is_required_by(unit) and not _assertions(unit)


def require_unmasked(service: str, user: bool) -> None:
    with suppress(NoSuchUnit):
        unit = Unit(name := name_for(service.replace("@.", "@any.")), user)
        if not os.path.getsize(unit.paths[0]):
            raise Error(f"{unit.paths[0]}: this masks {name}, so {service} could not start; remove it")


def require_startable(unit: Unit) -> None:
    """Raises Error if the service's way of asking for its companion would fail its next start."""
    paths = [f"{runtime}/alfwrapper/filtered/{unit.name}" for runtime in ("%t", "/run")]
    for line in _assertions(unit):
        if not is_required_by(unit):
            fix = f"remove it, or add Requires={_SPELLING} and After={_SPELLING}"
            raise Error(f"{line.place}: only {TEMPLATE} makes this path, so the service could not start; {fix}")
        if _with_name(unit, line.value) not in paths:
            raise Error(f"{line.place}: this is not the path that {TEMPLATE} makes; write {ASSERTION.strip()}")
    if is_required_by(unit):
        require_unmasked(unit.name, unit.user)


def require_reachable_network(unit: Unit) -> None:
    """The companion runs before the service, and so before a network namespace that is made for the service."""
    if unit.is_on("Service", "PrivateNetwork") and not unit.values("Service", "NetworkNamespacePath"):
        for line in (each for each in unit.rule_lines() if RULES[each.key].keeper):
            fix = "put the rule in a socket unit, or give the service a NetworkNamespacePath="
            raise Error(f"{line.place}: {line.key}= cannot be enforced with PrivateNetwork=yes; {fix}")
