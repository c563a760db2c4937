"""A unit and its drop-ins, found as systemd finds them, with no systemd running."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..errors import Error
from ..parsing import ini
from ..parsing.ini import Line
from ..rules.model import Setting
from . import unit_syntax

LISTEN_KEYS = tuple(
    f"Listen{kind}"
    for kind in ("Stream", "Datagram", "SequentialPacket", "FIFO", "Special", "Netlink", "MessageQueue", "USBFunction")
)


class NoSuchUnit(Error):
    pass


def _xdg(variable: str, default: str) -> str:
    return os.environ.get(variable) or os.path.expanduser(default)


def folders(user: bool) -> list[str]:
    """The load path, strongest first."""
    if not user:
        local = ["etc/@.control", "run/@.control", "run/systemd/transient", "run/systemd/generator.early", "etc/@"]
        local += ["etc/@.attached", "run/@", "run/@.attached", "run/systemd/generator"]
        local += ["usr/local/lib/@", "lib/@", "usr/lib/@", "run/systemd/generator.late"]
        return ["/" + folder.replace("@", "systemd/system") for folder in local]
    config, runtime = _xdg("XDG_CONFIG_HOME", "~/.config"), _xdg("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    bases = [config, "/etc/xdg", "/etc", runtime, "/run", _xdg("XDG_DATA_HOME", "~/.local/share")]
    bases += ["/usr/local/share", "/usr/share", "/usr/local/lib", "/usr/lib"]
    first = [f"{config}/systemd/user.control", f"{runtime}/systemd/user.control", f"{runtime}/systemd/transient"]
    return first + [f"{base}/systemd/user" for base in bases]


def full_name(text: str) -> str:
    name = text if text.endswith((".socket", ".service")) else f"{text}.socket"
    if not re.fullmatch(r"[A-Za-z0-9:_.\\][A-Za-z0-9:_.@\\-]{0,254}", name):
        raise Error(f"{text}: not a unit's name; give one like web.socket")
    return name


def _unescape(text: str) -> str:
    return re.sub(r"\\x([0-9a-f]{2})", lambda found: chr(int(found[1], 16)), text.replace("-", "/"))


class Unit:
    """`where` is a name or a path. `known` are the files that systemd says it loaded, the unit's own first."""

    def __init__(self, where: str, user: bool, known: Iterable[str] = ()) -> None:
        self.name, self.user = full_name(os.path.basename(where)), user
        self.stem, _, self._kind = self.name.rpartition(".")
        self._prefix, at, self._instance = self.stem.partition("@")
        self._names = [self.name] + [f"{self._prefix}@.{self._kind}"] * bool(at)
        search = folders(user)
        own = search
        if "/" in where:
            own = [os.path.dirname(where) or "/"]
            installed = os.path.realpath(own[0]) in map(os.path.realpath, search)
            search = search if installed else own
        known = list(known)
        candidates = known[:1] + [f"{folder}/{name}" for name in self._names for folder in own]
        path = next((candidate for candidate in candidates if os.path.lexists(candidate)), None)
        if path is None:
            raise NoSuchUnit(f"{where}: no such unit; give an installed unit's name, or the path of its file")
        self.paths = [path, *self._drop_ins(search, known[1:])]
        self.lines = [line for path in self.paths for line in unit_syntax.parse(ini.read_text(path), path)]

    def _drop_ins(self, search: list[str], known: list[str]) -> list[str]:
        dashes = [f"{self._prefix[: at + 1]}.{self._kind}" for at, c in enumerate(self._prefix) if c == "-" and at]
        places = [f"{folder}/{name}.d" for folder in search for name in self._names + dashes[::-1]]
        places += [f"{folder}/{self._kind}.d" for folder in search] + [os.path.dirname(path) for path in known]
        found: dict[str, str] = {}
        for place in places:
            try:
                names = os.listdir(place)
            except (FileNotFoundError, NotADirectoryError):
                continue
            for name in names:
                if name.endswith(".conf") and not name.startswith("."):
                    found.setdefault(name, f"{place}/{name}")
        return [found[name] for name in sorted(found)]

    def values(self, section: str, *keys: str) -> list[Line]:
        return ini.effective(self.lines, section, *keys)

    def last(self, section: str, key: str, default: str = "") -> str:
        found = self.values(section, key)
        return self.expand(found[-1]) if found else default

    def expand(self, line: Line) -> str:
        known = {
            "%": "%", "n": self.name, "N": self.stem, "p": self._prefix, "P": _unescape(self._prefix),
            "i": self._instance, "I": _unescape(self._instance),
            "h": os.path.expanduser("~" if self.user else "~root"),
            "t": _xdg("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}") if self.user else "/run",
            "E": _xdg("XDG_CONFIG_HOME", "~/.config") if self.user else "/etc",
            "S": _xdg("XDG_STATE_HOME", "~/.local/state") if self.user else "/var/lib",
        }  # fmt: skip

        def replace(found: re.Match[str]) -> str:
            if found[1] not in known:
                raise Error(f"{line.place}: {found[0]} is not supported; use %{' %'.join(known)}")
            if found[1] in "iI" and not self._instance:
                raise Error(f"{line.place}: {found[0]} needs an instance; name one, like {self._prefix}@NAME.socket")
            return known[found[1]]

        return re.sub(r"%(.?)", replace, line.value)

    def rule_lines(self) -> list[Line]:
        return unit_syntax.rule_lines(self.lines)

    def settings(self) -> list[Setting]:
        return [unit_syntax.setting(line, self.expand(line)) for line in self.rule_lines()]

    @property
    def accepts(self) -> bool:
        return self.last("Socket", "Accept").lower() in ("1", "yes", "y", "true", "t", "on")

    @property
    def service(self) -> str:
        if self.accepts:
            return f"{self._prefix}@.service"
        return self.last("Socket", "Service", f"{self.stem}.service")
