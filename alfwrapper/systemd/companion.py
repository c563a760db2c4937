"""How a service asks for its companion: the instance of alfwrapper@.service that filters it before it starts."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..errors import Error
from ..parsing.ini import Line
from ..rules.table import RULES
from .units import Unit

TEMPLATE = "alfwrapper@.service"
_SPELLING = "alfwrapper@%n.service"
DEPENDENCY = f"Requires={_SPELLING}\nAfter={_SPELLING}\n"
# A start can skip its dependencies, as Debian's `service` command does during boot. It cannot skip an assertion.
ASSERTION = "AssertPathExists=%t/alfwrapper/filtered/%n\n"
ADVICE = f"Requires={_SPELLING} and After={_SPELLING}, with {ASSERTION.strip()},"
_MAX_NAME = 255  # systemd ignores a dependency whose name is longer.


def name_for(service: str) -> str:
    return _SPELLING.replace("%n", service)


def is_one(name: str) -> bool:
    return name.startswith("alfwrapper@")


def link_for(service: str) -> str:
    """A link to the service's filtered cgroup. It leads nowhere once systemd has removed that cgroup."""
    runtime = "/run" if os.geteuid() == 0 else os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    return f"{runtime}/alfwrapper/filtered/{service}"


def remove_link(service: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(link_for(service))


def _mentions(unit: Unit) -> dict[str, Line]:
    """The lines that name a companion, by their key. systemd never clears a dependency, so all of them count."""
    found = {}
    for line in (each for each in unit.lines if each.section == "Unit" and each.key != "Description"):
        for word in filter(is_one, line.value.split()):
            if not unit.name.endswith(".service"):
                fix = "write ExecStartPost=+alfwrapper attach --unit %n in [Socket] instead"
                raise Error(f"{line.place}: {TEMPLATE} is for services; {fix}")
            if re.sub("%[nNpi]", lambda specifier: unit.specifier(specifier[0]), word) != name_for(unit.name):
                raise Error(f"{line.place}: {word} does not attach this unit's rules; write {_SPELLING}")
            found[line.key] = line
    return found


def is_required_by(unit: Unit) -> bool:
    """Raises Error if the unit names its companion in a way that could start it unfiltered."""
    lines = _mentions(unit)
    for line in lines.values():
        if "Requires" not in lines:
            raise Error(f"{line.place}: the service would start without its filter; add Requires={_SPELLING}")
        if "After" not in lines:
            raise Error(f"{line.place}: the service would start before its filter is on; add After={_SPELLING}")
        if "BindsTo" in lines or "Requisite" in lines:
            raise Error(f"{line.place}: {TEMPLATE} never stays active; name it only in Requires= and After=")
        if len(name_for(unit.name)) > _MAX_NAME:
            raise Error(f"{line.place}: the unit's name is too long to be a part of another; shorten it")
    return bool(lines)


def can_be_skipped(unit: Unit) -> bool:
    """Whether a service has a companion, but lacks the assertion that it has run."""
    asserted = (line.value for line in unit.values("Unit", "AssertPathExists"))
    return is_required_by(unit) and not any("/alfwrapper/filtered/" in value for value in asserted)


def require_reachable_network(unit: Unit) -> None:
    """The companion runs before the service, and so before a network namespace that is made for the service."""
    if unit.is_on("Service", "PrivateNetwork") and not unit.values("Service", "NetworkNamespacePath"):
        for line in (each for each in unit.rule_lines() if RULES[each.key].keeper):
            fix = "put the rule in a socket unit, or give the service a NetworkNamespacePath="
            raise Error(f"{line.place}: {line.key}= cannot be enforced with PrivateNetwork=yes; {fix}")
