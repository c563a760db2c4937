"""Lets a unit that has started before start again when one of its lists or keys is broken.

Each such unit has a folder, last-good/UNIT in the state folder. It holds the file `started`, and a copy of each
list as it was last in force. A copy is two lines of JSON: a header, then the entries as Prefix.code by IP version.
Keys are never copied, because deleting a key must revoke it.
"""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...errors import Error, warn
from ...files import ownership
from ...rules import review
from ...rules.files import FileReader, list_identity
from ...rules.model import Policy
from ...systemd.origin import TRIAL_FOLDER, Origin
from .. import files

if TYPE_CHECKING:
    from ...addresses.lists import AddressList
    from ...knock.keys import Key

_VERSION = 1
_STARTED = "started"


def _folder(unit: str) -> str:
    # With Accept=yes each connection has an instance of its own, named after its addresses. They share a folder.
    shared = re.sub(r"@\d+-.*:\d+-.*:\d+\.service$", "@.service", os.path.basename(unit))
    return ownership.require_roots(f"{files.lasting_folder()}/last-good/{shared}")


def _copy_name(identity: tuple[str, str, str]) -> str:
    from hashlib import sha256

    return sha256(json.dumps(identity).encode()).hexdigest()[:32] + ".list"


def _read_copy(copy: str, path: str, limit: int) -> AddressList | None:
    from ...addresses.lists.entries import AddressList, Refusal

    with suppress(OSError, ValueError, LookupError, TypeError, Refusal), open(copy, "rb") as file:
        header, body = json.loads(file.readline()), file.read()
        if header["version"] == _VERSION and header["checksum"] == _checksum(body):
            entries = AddressList(path, limit)
            for version, codes in json.loads(body).items():
                entries.extend(int(version), codes, [0] * len(codes))
            return entries
    return None


def _checksum(body: bytes) -> int:
    import zlib

    return zlib.crc32(body)


def _save_copy(copy: str, path: str, stamp: str | None, entries: AddressList) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError), open(copy, "rb") as file:
        header = json.loads(file.readline())
        is_current = stamp and (header["version"], header["stamp"]) == (_VERSION, stamp)
        if is_current and header["checksum"] == _checksum(file.read()):
            return
    body = json.dumps(entries.codes, separators=(",", ":")).encode()
    header = {"version": _VERSION, "path": path, "stamp": stamp, "checksum": _checksum(body)}
    files.write_whole(copy, json.dumps(header).encode() + b"\n" + body)


class _ForgivingReader(FileReader):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def read_list(self, path: str, limit: int, **how: Any) -> AddressList:
        try:
            return super().read_list(path, limit, **how)
        except Error as error:
            copy = f"{self._folder}/{_copy_name(list_identity(path, how))}"
            entries = _read_copy(copy, path, limit)
            if entries is None:
                raise
            saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(os.path.getmtime(copy)))
            self.problems.append(f"started with the last good copy of a list, from {saved}: {error}")
            return entries

    def read_key(self, path: str) -> Key | None:
        try:
            return super().read_key(path)
        except Error as error:
            self.problems.append(f"started without a key, so its knocks are refused: {error}")
            return None


def read(origin: Origin, unit: str) -> Policy:
    """The rules to start with. It prints their warnings. Without a unit, nothing is forgiven."""
    reader = None
    with suppress(Error):  # remember() reports a folder that cannot be trusted.
        if unit and os.path.exists(f"{_folder(unit)}/{_STARTED}"):
            reader = _ForgivingReader(_folder(unit))
    policy = origin.read(reader)
    for warning in (*policy.files.problems, *policy.warnings, *review.at_start(policy)):
        warn(warning)
    return policy


def remember(policy: Policy, unit: str) -> None:
    """Call it once these rules are in force for the unit. If they cannot be stored, it only warns."""
    if not unit:
        return
    try:
        folder, lists = _folder(unit), policy.files.lists
    except Error as error:
        warn(f"a broken list or key may stop the next start: {error}")
        return
    if not lists and "keys" not in policy.kinds and not os.path.isdir(folder):
        with suppress(OSError):  # Nothing can break yet, so a unit without a state folder hears nothing of it.
            _mark_started(folder)
        return
    try:
        _mark_started(folder)
        copies = {_copy_name(identity): identity for identity in lists}
        # `protect --try` may go back to the earlier rules, which then need their copies.
        is_trial = os.path.exists(f"{TRIAL_FOLDER}/{unit}.d/alfwrapper.conf")
        for name in os.listdir(folder):
            if name.endswith(".list") and name not in copies and not is_trial:
                os.unlink(f"{folder}/{name}")
        for name, identity in copies.items():
            if (entries := lists[identity]) is not None:
                _save_copy(f"{folder}/{name}", identity[0], policy.files.stamps.get(identity[0]), entries)
    except OSError as error:
        fix = "free some space or make it writable (in a unit, StateDirectory=%N does)"
        warn(f"{folder}: {error.strerror}, so a broken list or key may stop the next start; {fix}")


def _mark_started(folder: str) -> None:
    if not os.path.exists(f"{folder}/{_STARTED}"):
        os.makedirs(os.path.dirname(folder), 0o755, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        files.write_whole(f"{folder}/{_STARTED}", json.dumps({"version": _VERSION}).encode())


def forget(unit: str) -> None:
    """Makes the unit's next start a first one."""
    import shutil

    with suppress(Error):
        shutil.rmtree(_folder(unit), ignore_errors=True)
