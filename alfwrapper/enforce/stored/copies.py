"""Copies of what was last in force for a unit, in the folder last-good/UNIT of the state folder.

Each is a record with a checksum, whose body is JSON. In *.list it is the entries as Prefix.code by IP version, and in
*.rules a Reading and an Outline. The rules of a trial are in *.trial, so that a reboot finds the earlier ones.
The record `started` marks a unit that has started. Keys are never copied, because deleting a key must revoke it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from zlib import crc32

from ...errors import Error, warn
from ...files import storage
from ...rules.model import Policy
from ...rules.opening import Outline
from ...rules.reading import Reading
from ...systemd import kept_files, names
from ...systemd.origin import TRIAL_FOLDER

DAMAGE = (Error, ValueError, LookupError, TypeError, AttributeError)
_VERSION = 1
_STARTED = "started"


class Rules(NamedTuple):
    reading: Reading
    outline: Outline


def _name(identity: object, suffix: str) -> str:
    from hashlib import sha256

    return f"{sha256(json.dumps(identity).encode()).hexdigest()[:32]}.{suffix}"


def _read(path: str) -> tuple[dict[str, Any], bytes]:
    header, body = storage.read_record(path, _VERSION)
    return (header, body) if header.get("checksum") == crc32(body) else ({}, b"")


def _encoded(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _write(path: str, fields: dict[str, Any], body: bytes) -> None:
    storage.write_record(path, _VERSION, {**fields, "checksum": crc32(body)}, body)


class Copies:
    def __init__(self, unit: str) -> None:
        self._unit, name = unit, os.path.basename(unit)
        self._place = f"last-good/{names.template(name) if names.is_for_one_connection(name) else name}"

    def _path(self, name: str) -> str:
        return f"{storage.state_path(self._place)}/{name}"

    @property
    def _is_on_trial(self) -> bool:
        if path := kept_files.path_of(self._unit):
            return os.path.exists(kept_files.trial_path(path))
        return os.path.exists(f"{TRIAL_FOLDER}/{self._unit}.d/alfwrapper.conf")

    def _rules_names(self, purpose: str) -> list[str]:
        """The first is the one to write."""
        suffixes = ("trial", "rules") if self._is_on_trial and not purpose else ("rules",)
        return [_name(purpose, suffix) for suffix in suffixes]

    @property
    def has_started(self) -> bool:
        with suppress(Error):  # Saving reports a folder that cannot be trusted.
            return bool(self._unit) and os.path.exists(self._path(_STARTED))
        return False

    @property
    def has_unknown_rules(self) -> bool:
        """It has started, but with no copy of its rules, as under 0.2.0. Its present ones are then taken for those."""
        return not storage.read_record(self._path(_STARTED), _VERSION)[0].get("has_rules", False)

    def rules(self, purpose: str = "") -> Rules | None:
        for name in self._rules_names(purpose):
            with suppress(*DAMAGE):
                reading, outline = json.loads(_read(self._path(name))[1])
                return Rules(Reading.from_json(*reading), Outline.from_json(*outline))
        return None

    def of_list(self, identity: tuple[str, str, str]) -> tuple[Any, Any, float]:
        """Its codes, its file's stamp, and when it was saved. Raises one of DAMAGE."""
        header, body = _read(path := self._path(_name(identity, "list")))
        return json.loads(body), header["stamp"], os.path.getmtime(path)

    def _change(self, write: Callable[[str], None], has_rules: bool, is_needed: bool = True) -> None:
        """`write` gets the folder. If that cannot be written, this only warns."""
        consequence = "broken rules, lists or keys may stop the next start"
        try:
            folder = storage.state_path(self._place, writing=True)
            started = storage.read_record(f"{folder}/{_STARTED}", _VERSION)[0]
            storage.make_folder(folder, 0o700)
            write(folder)
            if started.get("has_rules") != has_rules:
                storage.write_record(f"{folder}/{_STARTED}", _VERSION, {"unit": self._unit, "has_rules": has_rules})
        except OSError as error:
            if is_needed:
                fix = "free some space or make it writable (in a unit, StateDirectory=%N does)"
                warn(f"{folder}: {error.strerror}, so {consequence}; {fix}")
        except Error as error:
            warn(f"{consequence}: {error}")

    def _save_lists(self, policy: Policy, folder: str) -> None:
        wanted = {_name(identity, "list"): identity for identity in policy.files.used}
        # `protect --try` may go back to the earlier rules, which then need their copies.
        for name in () if self._is_on_trial else os.listdir(folder):
            if name.endswith(".list") and name not in wanted:
                os.unlink(f"{folder}/{name}")
        for name, identity in wanted.items():
            path, stamp = f"{folder}/{name}", policy.files.stamps.get(identity[0])
            if identity not in policy.files.replaced and not (stamp and _read(path)[0].get("stamp") == stamp):
                _write(path, {"path": identity[0], "stamp": stamp}, _encoded(policy.files.used[identity].codes))

    def save(self, policy: Policy, with_lists: bool = True) -> None:
        def write(folder: str) -> None:
            path = f"{folder}/{self._rules_names(policy.files.purpose)[0]}"
            if _read(path)[1] != (body := _encoded(Rules(Reading.of(policy), Outline.of(policy)))):
                _write(path, {}, body)
            if with_lists:
                self._save_lists(policy, folder)

        self._change(write, has_rules=True, is_needed=any(policy.files.stamps.values()))

    def forget_rules(self) -> None:
        """The unit counts as started, and its next start takes its rules as they are."""

        def remove(folder: str) -> None:
            for suffix in ("trial", "rules"):
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{_name('', suffix)}")

        self._change(remove, has_rules=False)

    def end_trial(self, is_kept: bool) -> None:
        with suppress(Error, FileNotFoundError):
            trial = self._path(_name("", "trial"))
            os.rename(trial, self._path(_name("", "rules"))) if is_kept else os.unlink(trial)

    @contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        """If the block fails, the copy of the rules is put back as it was."""
        earlier: dict[str, bytes] = {}
        with suppress(Error):
            for path in map(self._path, (_STARTED, _name("", "trial"), _name("", "rules"))):
                earlier[path] = b""
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    earlier[path] = file.read()
        try:
            yield
        except BaseException:
            for path, data in earlier.items():
                with suppress(OSError):
                    storage.write_whole(path, data) if data else os.unlink(path)
            raise

    def forget(self) -> None:
        """Makes the unit's next start a first one."""
        import shutil

        with suppress(Error):
            shutil.rmtree(self._path(""), ignore_errors=True)
