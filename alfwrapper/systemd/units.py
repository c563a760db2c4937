"""A unit and its drop-ins, found as systemd finds them, with no systemd running."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..addresses.values import YES
from ..errors import Error
from ..files import ini
from ..files.ini import Line
from ..rules.model import Setting
from . import unit_syntax
from .names import full, template

LISTEN_KEYS = tuple(
    f"Listen{kind}"
    for kind in ("Stream", "Datagram", "SequentialPacket", "FIFO", "Special", "Netlink", "MessageQueue", "USBFunction")
)
_MAX_ALIAS_DEPTH = 8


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


def _unescape(text: str) -> str:
    return re.sub(r"\\x([0-9a-f]{2})", lambda found: chr(int(found[1], 16)), text.replace("-", "/"))


def _drop_in_names(name: str) -> list[str]:
    """The names whose drop-ins count for a unit, strongest first: its own, its template's, and its dash prefixes'."""
    stem, _, kind = name.rpartition(".")
    prefix, at, instance = stem.partition("@")
    names = [name, *(_drop_in_names(template(name)) if instance else ())]
    if (dash := prefix.removesuffix("-").rfind("-")) > 0:
        names += _drop_in_names(f"{prefix[: dash + 1]}{at + instance if instance else ''}.{kind}")
    return list(dict.fromkeys(names))


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_among(folder: str, search: list[str]) -> bool:
    return os.path.realpath(folder) in map(os.path.realpath, search)


def _aliases(search: list[str], kind: str) -> dict[str, str]:
    """For each name that is a symbolic link to another unit in the load path, that unit's name."""
    inside = set(map(os.path.realpath, search))
    targets: dict[str, str] = {}
    for folder in search:
        for name in _listed(folder):
            if name.endswith(kind) and name not in targets:
                targets[name] = name
                if os.path.islink(path := f"{folder}/{name}"):
                    target = os.path.join(folder, os.readlink(path))
                    if os.path.realpath(os.path.dirname(target)) in inside and target.endswith(kind):
                        targets[name] = os.path.basename(target)
    return {name: target for name, target in targets.items() if name != target}


def _real_name(name: str, aliases: dict[str, str]) -> str:
    for _ in range(_MAX_ALIAS_DEPTH):
        instance = name.rpartition(".")[0].partition("@")[2]
        name = aliases.get(name, aliases.get(template(name), name)).replace("@.", f"@{instance}.")
    return name


def _user_state_folder() -> str:
    """What %S means in a user's unit. Before version 254, systemd kept state in the configuration folder."""
    from glob import glob

    libraries = glob("/usr/lib*/systemd/libsystemd-shared-*") + glob("/usr/lib/*/systemd/libsystemd-shared-*")
    versions = [int(found[1]) for path in libraries if (found := re.search(r"shared-(\d+)", path))]
    if versions and max(versions) < 254:
        return _xdg("XDG_CONFIG_HOME", "~/.config")
    return _xdg("XDG_STATE_HOME", "~/.local/state")


class Unit:
    """`where` is a name or a path.

    `known` are the files that systemd loaded at some time, the unit's own first. They only add to the load path:
    a file that systemd would prefer now, such as the copy from `systemctl edit --full`, is read in their place.
    """

    def __init__(self, where: str, user: bool, known: Iterable[str] = ()) -> None:
        self.name, self.user = full(os.path.basename(where)), user
        known = [path for path in known if path]
        search = own = folders(user)
        if "/" in where:
            own = [os.path.dirname(where) or "/"]
            search = search if _is_among(own[0], search) else own
        elif known and not _is_among(os.path.dirname(known[0]), search):
            own = [os.path.dirname(known[0]), *search]  # The manager has a load path of its own.
        aliases = _aliases(search, os.path.splitext(self.name)[1])
        if (real_name := _real_name(self.name, aliases)) != self.name:
            self.name, own = real_name, search
        self.stem, _, self._kind = self.name.rpartition(".")
        self._prefix, _, self._instance = self.stem.partition("@")
        candidates = [f"{folder}/{name}" for name in (self.name, template(self.name)) for folder in own] + known[:1]
        path = next((candidate for candidate in candidates if os.path.lexists(candidate)), None)
        if path is None:
            raise NoSuchUnit(f"{where}: no such unit; give an installed unit's name, or the path of its file")
        others = sorted(alias.replace("@.", f"@{self._instance}.") for alias in aliases)
        names = [self.name, *(other for other in others if _real_name(other, aliases) == self.name)]
        self.paths = [path, *self._drop_ins(names, search, known[1:])]
        # A mistake in the rules must not hide the rest from a start that can go on with the earlier ones.
        self._faults: list[Error] = []
        self.lines = [
            line for path in self.paths for line in unit_syntax.parse(ini.read_text(path), path, "", self._faults)
        ]

    def _drop_ins(self, names: list[str], search: list[str], known: list[str]) -> list[str]:
        places = [f"{folder}/{each}.d" for name in names for folder in search for each in _drop_in_names(name)]
        places += [f"{folder}/{self._kind}.d" for folder in search] + [os.path.dirname(path) for path in known]
        found: dict[str, str] = {}
        for place in places:
            for name in _listed(place):
                if name.endswith(".conf") and not name.startswith("."):
                    found.setdefault(name, f"{place}/{name}")
        return [found[name] for name in sorted(found)]

    def values(self, section: str, *keys: str) -> list[Line]:
        return ini.effective(self.lines, section, *keys)

    def last(self, section: str, key: str, default: str = "") -> str:
        found = self.values(section, key)
        return self.expand(found[-1]) if found else default

    def is_on(self, section: str, key: str) -> bool:
        return self.last(section, key).lower() in YES

    def specifier(self, text: str) -> str:
        """One of those that are made of the unit's name. In a template, the instance is empty."""
        return {"%n": self.name, "%N": self.stem, "%p": self._prefix, "%i": self._instance}[text]

    def expand(self, line: Line) -> str:
        known = {
            "%": "%", "n": self.name, "N": self.stem, "p": self._prefix, "P": _unescape(self._prefix),
            "i": self._instance, "I": _unescape(self._instance),
            "h": os.path.expanduser("~" if self.user else "~root"),
            "t": _xdg("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}") if self.user else "/run",
            "E": _xdg("XDG_CONFIG_HOME", "~/.config") if self.user else "/etc",
            "S": _user_state_folder() if self.user and "%S" in line.value else "/var/lib",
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

    @property
    def has_our_section(self) -> bool:
        """Also one that is misspelt, or whose rules are all commented out."""
        return bool(self._faults) or any(unit_syntax.is_ours(line.section) for line in self.lines)

    def forget_faults_in(self, path: str) -> None:
        """For a file that is about to be replaced."""
        self._faults = [fault for fault in self._faults if not str(fault).startswith(f"{path}:")]

    def require_valid_syntax(self) -> None:
        for fault in self._faults:
            raise fault

    def settings(self) -> list[Setting]:
        self.require_valid_syntax()
        return unit_syntax.settings(self.lines, self.expand)

    @property
    def accepts(self) -> bool:
        return self.is_on("Socket", "Accept")

    @property
    def service(self) -> str:
        if self.accepts:
            return f"{self._prefix}@.service"
        return self.last("Socket", "Service", f"{self.stem}.service")
