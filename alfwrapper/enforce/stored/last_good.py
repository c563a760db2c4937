"""Lets a unit that has started before start again when one of its lists or keys is broken.

Each such unit has a folder, last-good/UNIT in the state folder. It holds the record `started`, and a record for each
list as it was last in force, whose body is JSON: the entries as Prefix.code by IP version.
Keys are never copied, because deleting a key must revoke it.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...errors import Error, warn
from ...files import storage
from ...rules import review
from ...rules.files import FileReader, list_identity
from ...rules.model import Policy
from ...systemd import names
from ...systemd.origin import TRIAL_FOLDER, Origin

if TYPE_CHECKING:
    from ...addresses.lists import AddressList
    from ...knock.keys import Key

_VERSION = 1
_STARTED = "started"


def _folder(unit: str, writing: bool = False) -> str:
    unit = os.path.basename(unit)
    return storage.state_path(
        f"last-good/{names.template(unit) if names.is_for_one_connection(unit) else unit}", writing
    )


def _copy_name(identity: tuple[str, str, str]) -> str:
    from hashlib import sha256

    return sha256(json.dumps(identity).encode()).hexdigest()[:32] + ".list"


def _intact_copy(copy: str) -> tuple[dict[str, Any], bytes]:
    from zlib import crc32

    header, body = storage.read_record(copy, _VERSION)
    return (header, body) if header.get("checksum") == crc32(body) else ({}, b"")


def _save_copy(copy: str, path: str, stamp: str | None, entries: AddressList) -> None:
    from zlib import crc32

    if _intact_copy(copy)[0].get("stamp") != stamp or not stamp:
        body = json.dumps(entries.codes, separators=(",", ":")).encode()
        storage.write_record(copy, _VERSION, {"path": path, "stamp": stamp, "checksum": crc32(body)}, body)


class _ForgivingReader(FileReader):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def read_list(self, path: str, limit: int, **how: Any) -> AddressList:
        from ...addresses.lists.entries import AddressList, Refusal

        try:
            return super().read_list(path, limit, **how)
        except Error as error:
            copy, entries = f"{self._folder}/{_copy_name(list_identity(path, how))}", AddressList(path, limit)
            try:
                for version, codes in json.loads(_intact_copy(copy)[1]).items():
                    entries.extend(int(version), codes, [0] * len(codes))
            except (Error, ValueError, LookupError, TypeError, Refusal):
                raise error from None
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


def _store(policy: Policy, unit: str, folder: str) -> None:
    if not storage.read_record(f"{folder}/{_STARTED}", _VERSION)[0]:
        storage.make_folder(folder, 0o700)
        storage.write_record(f"{folder}/{_STARTED}", _VERSION, {"unit": unit})
    copies = {_copy_name(identity): identity for identity in policy.files.lists}
    # `protect --try` may go back to the earlier rules, which then need their copies.
    if not os.path.exists(f"{TRIAL_FOLDER}/{unit}.d/alfwrapper.conf"):
        for name in (name for name in os.listdir(folder) if name.endswith(".list") and name not in copies):
            os.unlink(f"{folder}/{name}")
    for name, identity in copies.items():
        if (entries := policy.files.lists[identity]) is not None:
            _save_copy(f"{folder}/{name}", identity[0], policy.files.stamps.get(identity[0]), entries)


def remember(policy: Policy, unit: str) -> None:
    """Call it once these rules are in force for the unit. If they cannot be stored, it only warns."""
    try:
        if unit:
            _store(policy, unit, folder := _folder(unit, writing=True))
    except Error as error:
        warn(f"a broken list or key may stop the next start: {error}")
    except OSError as error:
        if policy.files.lists or "keys" in policy.kinds:  # Otherwise nothing can break.
            fix = "free some space or make it writable (in a unit, StateDirectory=%N does)"
            warn(f"{folder}: {error.strerror}, so a broken list or key may stop the next start; {fix}")


def forget(unit: str) -> None:
    """Makes the unit's next start a first one."""
    import shutil

    with suppress(Error):
        shutil.rmtree(_folder(unit), ignore_errors=True)
