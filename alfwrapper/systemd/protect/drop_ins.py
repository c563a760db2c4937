"""The drop-ins that `protect` writes."""

from __future__ import annotations

import os

from ...errors import Error
from ...rules import table
from ...rules.model import Setting
from ..own_command import quote
from ..unit_syntax import SECTION
from ..units import Unit

_NOTICE = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"
WAS_STOPPED = "# The socket was stopped before, and --undo stops it again.\n"


def socket_path(socket: str) -> str:
    return f"/etc/systemd/system/{socket}.d/alfwrapper.conf"


def service_path(socket: str, service: str) -> str:
    """Named for the socket, since several may start one service."""
    return f"/etc/systemd/system/{service}.d/alfwrapper-{socket.removesuffix('.socket')}.conf"


def _line(setting: Setting) -> str:
    value = (
        os.path.abspath(table.path_of(setting)) if table.RULES[setting.key].is_path else " ".join(setting.value.split())
    )
    if not value.isprintable() or value != value.strip() or value.endswith("\\"):
        raise Error(f"{table.quote(setting)}: a unit cannot hold this value; rename the file")
    return f"{setting.key}={value.replace('%', '%%')}\n"


def for_socket(command: str, settings: list[Setting], was_stopped: bool) -> str:
    hook = f"[Socket]\nExecStartPost=+{command} attach --unit %n\n"
    return f"{_NOTICE}{WAS_STOPPED * was_stopped}{hook}\n[{SECTION}]\n{''.join(map(_line, settings))}"


def runs_sshd(service: Unit) -> bool:
    return any("/sshd " in f"{line.value} " for line in service.values("Service", "ExecStart"))


def for_service(command: str, socket: Unit, service: Unit) -> str:
    text = _NOTICE
    if not socket.accepts:
        text += "# Started without its socket, the service could bind the port by itself, unfiltered.\n"
        text += f"[Unit]\nRequires={socket.name}\nAfter={socket.name}\n\n"
    text += f"[Service]\nExecStartPre=+{command} attach --verify --unit {quote(socket.name)}\n"
    if not socket.accepts and runs_sshd(service):
        text += "# On SIGHUP sshd binds the port by itself. A restart rereads its settings too, and ends no login.\n"
        checks = [line for line in service.values("Service", "ExecReload") if line.value.endswith("/sshd -t")]
        text += "ExecReload=\n" + "".join(f"ExecReload={line.value}\n" for line in checks)
        text += "ExecReload=systemd-run --quiet --no-block --collect --property=After=%n systemctl try-restart %n\n"
    return text


def read(path: str) -> str | None:
    try:
        with open(path) as file:
            text = file.read()
    except FileNotFoundError:
        return None
    if not text.startswith(_NOTICE):
        raise Error(f"{path}: `protect` did not write this, and leaves it alone; move it away")
    return text


def write(path: str, text: str | None) -> None:
    """None removes it. One that holds a secret is for root alone."""
    folder = os.path.dirname(path)
    if text is None:
        if os.path.lexists(path):
            os.unlink(path)
            if not os.listdir(folder):
                os.rmdir(folder)
        return
    os.makedirs(folder, 0o755, exist_ok=True)
    secret = any(f"\n{rule.key}=" in text for rule in table.RULES.values() if rule.secret)
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        os.fchmod(file.fileno(), 0o600 if secret else 0o644)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)
