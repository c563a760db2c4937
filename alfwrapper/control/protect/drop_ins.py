"""The text of the drop-ins that `protect` writes."""

from __future__ import annotations

import os
import re

from ...addresses import values
from ...systemd import companion, unit_syntax
from ...systemd.units import Unit

NOTICE = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"
FORMAT = 3  # Format 1 has no such line. Up to format 2, a service has a hook in place of its companion.
HEADER = f"{NOTICE}# Format {FORMAT}\n"
WAS_STOPPED = "# The socket was stopped before, and --undo stops it again.\n"
DRY_RUN = "\n[Service]\n# Without this, `alfwrapper run` would refuse the socket.\nEnvironment=ALFWRAPPER_DRY_RUN=yes\n"
FOLDER = "/etc/systemd/system"

_TIMEOUT = "10min"


def rules_path(unit: str) -> str:
    return f"{FOLDER}/{unit}.d/alfwrapper.conf"


def service_path(socket: str, service: str) -> str:
    """Named for the socket, since several may start one service."""
    return f"{FOLDER}/{service}.d/alfwrapper-{socket.removesuffix('.socket')}.conf"


def unit_of(path: str) -> str:
    """The unit that a drop-in changes."""
    return os.path.basename(os.path.dirname(path)).removesuffix(".d")


def owner(path: str) -> str:
    """The unit whose protection one of our drop-ins belongs to."""
    other = os.path.basename(path).removesuffix(".conf").partition("-")[2]
    if not other:
        return unit_of(path)
    return other if unit_of(path).endswith(".socket") else f"{other}.socket"


def frame(text: str | None, path: str) -> object:
    """What a drop-in says besides its rules, in a form that can be compared."""
    lines = unit_syntax.parse(text or "", path, "", [])
    return unit_syntax.format_of(text or ""), [line[:3] for line in lines if not unit_syntax.is_ours(line.section)]


def timeout_line(unit: Unit) -> str:
    """The line that gives a socket unit's hook time for long lists or a C filter. It never lowers the unit's limit."""
    own = [line for line in unit.values("Socket", "TimeoutSec") if not _is_from_protect(line.path)]
    try:
        is_short = not own or values.duration(own[-1].value) < values.duration(_TIMEOUT)
    except ValueError:
        is_short = not re.fullmatch(r"infinity|0+ *[a-z]*", own[-1].value)  # These mean no limit.
    return f"TimeoutSec={_TIMEOUT}\n" if is_short else ""


def _is_from_protect(path: str) -> bool:
    return bool(re.search(r"\.d/alfwrapper(-[^/]+)?\.conf$", path))


def for_socket(command: str, socket: Unit, rules: str, was_stopped: bool) -> str:
    text = HEADER + (WAS_STOPPED if was_stopped else "")
    return f"{text}[Socket]\n{timeout_line(socket)}ExecStartPost=+{command} attach --unit %n\n{rules}"


def runs_sshd(service: Unit) -> bool:
    return any("/sshd " in f"{line.value} " for line in service.values("Service", "ExecStart"))


def companion_section(service: str) -> str:
    """A template's instances are one connection's each, and are never started by hand."""
    return f"[Unit]\n{companion.DEPENDENCY}{'' if '@.' in service else companion.ASSERTION}"


def for_service(socket: Unit, service: Unit) -> str:
    """For the service of a protected socket."""
    text = HEADER + companion_section(service.name)
    if not socket.accepts:
        text += "# Started without its socket, the service could bind the port by itself, unfiltered.\n"
        text += f"Requires={socket.name}\nAfter={socket.name}\n"
    if any(line.key == "DryRun" for line in socket.rule_lines()):
        text += DRY_RUN
    if not socket.accepts and runs_sshd(service):
        text += "\n[Service]\n"
        text += "# On SIGHUP sshd binds the port by itself. A restart rereads its settings too, and ends no login.\n"
        checks = [line for line in service.values("Service", "ExecReload") if line.value.endswith("/sshd -t")]
        text += "ExecReload=\n" + "".join(f"ExecReload={line.value}\n" for line in checks)
        text += "ExecReload=systemd-run --quiet --no-block --collect --property=After=%n systemctl try-restart %n\n"
    return text
