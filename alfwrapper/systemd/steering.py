"""Whether a unit lets a user steer what root runs for it.

A hook with + is root, but it has the unit's environment and sees the unit's files. Our command ignores all that it
can. It cannot ignore what acts before its first instruction: the dynamic loader's variables, and the mounts.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob

from ..errors import Error
from ..files import ini, ownership
from ..files.ini import Line
from ..kernel import privileges
from . import calls, checks, companion
from .units import Unit

_ROOTS = ("RootDirectory", "RootImage")
_MOUNTS = (
    "BindPaths", "BindReadOnlyPaths", "TemporaryFileSystem", "MountImages", "ExtensionImages", "ExtensionDirectories",
)  # fmt: skip
# The variables that name code for the dynamic loader, the C library, OpenSSL or even an isolated Python.
_NAMES_CODE = re.compile(
    "LD_(PRELOAD|AUDIT|LIBRARY_PATH|ORIGIN_PATH|DEBUG_OUTPUT|PROFILE_OUTPUT)|GCONV_PATH|LOCPATH|NLSPATH"
    "|OPENSSL_(CONF|CONF_INCLUDE|MODULES|ENGINES)|PYTHONEXECUTABLE|__PYVENV_LAUNCHER__"
)
# systemd gives these folders to the unit's user when it starts, so they may not exist yet.
_OWN_FOLDERS = {
    "RuntimeDirectory": "/run", "StateDirectory": "/var/lib", "CacheDirectory": "/var/cache",
    "LogsDirectory": "/var/log",
}  # fmt: skip
_PEOPLE = range(1000, 60001)  # Other user ids belong to services.


def _split(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text)
    return text.split()


class _Settings:
    def __init__(self, unit: Unit) -> None:
        self._unit, self._section = unit, "Service" if checks.is_service(unit) else "Socket"
        users = self._values("User")
        self.user = self._expand(users[-1]) if users else ""
        self.has_user = self.user not in ("", "root", "0") or unit.is_on(self._section, "DynamicUser")
        self._own_folders = [
            f"{base}/{name.partition(':')[0].strip('/')}/"
            for key, base in (_OWN_FOLDERS.items() if self.has_user else ())
            for line in self._values(key)
            for name in _split(self._expand(line))
        ]

    def _values(self, *keys: str) -> list[Line]:
        return [line for key in keys for line in self._unit.values(self._section, key)]

    def _expand(self, line: Line) -> str:
        """As far as it can be, since a template or a specifier that we do not know is no fault here."""

        def one(found: re.Match[str]) -> str:
            with suppress(Error):
                return self._unit.expand(line._replace(value=found[0]))
            return {"%C": "/var/cache", "%L": "/var/log", "%T": "/tmp", "%V": "/var/tmp"}.get(found[0], "*")

        return re.sub("%.", one, line.value)

    def root_calls(self) -> Iterator[tuple[Line, calls.Call]]:
        """The lines that start alfwrapper with more privilege than the unit's program has."""
        keys = dict.fromkeys(line.key for line in self._unit.lines if line.key.startswith("Exec"))
        for line in self._values(*keys):
            call = calls.parse(line)
            is_lifted = bool(set("+!") & set(call.prefixes))
            is_lifted |= line.key != "ExecStart" and self._unit.is_on(self._section, "PermissionsStartOnly")
            starts_as_root = not self.has_user and (call.words[:1] == ("attach",) or bool(call.value("--user")))
            if call.program and (is_lifted or starts_as_root) and not companion.is_one(self._unit.name):
                yield line, call

    def is_writable(self, pattern: str) -> bool:
        """Whether a user could decide what is at a path. A relative one is in a folder of the unit's choice."""
        if not pattern.startswith("/") or f"{os.path.normpath(pattern)}/".startswith(tuple(self._own_folders)):
            return True
        return any(ownership.writers(pattern, *glob(pattern)))

    def _loads_users_code(self, assignments: Iterable[str]) -> str:
        """The name of a variable that does, if there is one."""
        for name, _, value in (each.strip().partition("=") for each in assignments):
            if _NAMES_CODE.fullmatch(name := name.strip()) and (value := value.strip().strip("\"'")):
                is_list_of_libraries = name in ("LD_PRELOAD", "LD_AUDIT")  # The loader finds a bare name by itself.
                paths = (each for each in re.split("[: ;]", value) if "/" in each or not is_list_of_libraries)
                if any(self.is_writable(path) or any(ownership.writers(*glob(f"{path}/*"))) for path in paths):
                    return name
        return ""

    def _environment(self) -> Iterator[tuple[Line, str]]:
        for line in self._values("Environment"):
            if name := self._loads_users_code(_split(self._expand(line))):
                yield line, f"{name} names code that a user can write"
        for line in self._values("EnvironmentFile"):
            pattern = self._expand(line).removeprefix("-")
            if self.is_writable(pattern):
                yield line, f"a user can write {pattern}, which sets the environment"
            for path in glob(pattern):
                with suppress(Error):  # Only root may be able to read it.
                    if name := self._loads_users_code(ini.read_text(path).splitlines()):
                        yield line, f"{name} in {path} names code that a user can write"

    def levers(self, line: Line, call: calls.Call) -> Iterator[tuple[Line, str]]:
        """Each setting through which a user could steer a call, and how."""
        has_own_root = line.key == "ExecStart" or not self._unit.is_on(self._section, "RootDirectoryStartOnly")
        for setting in self._values(*(_ROOTS if has_own_root else ()), *_MOUNTS):
            yield setting, f"{setting.key}= changes the files that alfwrapper sees"
        yield from self._environment()
        if not call.is_isolated:
            yield line, "without -I, Python loads code from the unit's home, environment and working directory"
        if "/" in call.program and self.is_writable(program := self._expand(line._replace(value=call.program))):
            yield line, f"a user can write {program}"
        for setting in () if "/" in call.program else self._values("ExecSearchPath"):
            if any(self.is_writable(f"{folder}/{call.program}") for folder in self._expand(setting).split(":")):
                yield setting, "a user can write a folder in ExecSearchPath="


def _fix(unit: Unit, line: Line, call: calls.Call) -> str:
    if not checks.is_service(unit):
        return f"remove that from the socket unit, and write {checks.hook_line(unit)}"
    if call.words[:1] == ("attach",):
        by_hand = f"remove {line.key}= at {line.place}, and add {companion.ADVICE} to [Unit]"
        is_from_protect = os.path.basename(line.path).startswith("alfwrapper")
        return f"{by_hand}; after a pip upgrade, `alfwrapper install` does that" if is_from_protect else by_hand
    if user := call.value("--user"):
        return f"set User={user} instead, put the rules in [X-Alfwrapper], and add {companion.ADVICE} to [Unit]"
    return f"run the command at {line.place} from a unit of its own"


def service_user(unit: Unit) -> str:
    service = checks.started_by(unit)
    return _Settings(service).user if service else ""


def require_trusted_filter(paths: Iterable[str], user: str) -> None:
    """For the source of a C filter that root loads for a unit, whose program runs as `user`.

    Root's programs may read all of the kernel's memory. An admin's own home will do, but not a service's.
    """
    for writer in ownership.writers(*paths):
        if writer.uid not in _PEOPLE or user in (str(writer.uid), privileges.user_name(writer.uid)):
            cause = "a service's user can write this, and root would load the filter's source from there"
            raise Error(f"{writer.path}: {cause}; move the source to /etc/alfwrapper")


def require_none(unit: Unit) -> None:
    """A socket unit's service is judged with it."""
    if unit.user:
        return
    for each in filter(None, (unit, None if checks.is_service(unit) else checks.service_of(unit))):
        require_none_in(each)


def require_none_in(unit: Unit) -> None:
    settings = _Settings(unit)
    for line, call in settings.root_calls():
        for setting, how in settings.levers(line, call):
            raise Error(f"{setting.place}: {how}, so a user could steer what root runs; {_fix(unit, line, call)}")
    filters = (line for line in unit.rule_lines() if line.key == "Filter")
    sources = [os.path.join(os.path.dirname(line.path), unit.expand(line)) for line in filters]
    if sources:
        require_trusted_filter(sources, service_user(unit))
