"""What `update` keeps on disk. Each set has a folder, with two files for each fetched source:

KEY.txt    the last good copy, a plain list under one header line; written only when the list changes
KEY.json   when the source was last tried, and what came of it

KEY is a digest of the source with its Select= and Match=, so an edited source never gets another's copy.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import sha256
from typing import Any, NamedTuple

from ...errors import Error
from ...files import locks, storage
from .definition import Definition, Source
from .sources import DAY

VERSION = 1
SYSTEM_FOLDER = f"{storage.SYSTEM_STATE}/sets"
_HEADER = f"# alfwrapper stored list, version {VERSION}, sha256 ".encode()
_KEEP_UNUSED = 30 * DAY  # So that an edit of a set can be undone without the network.


class State(NamedTuple):
    attempted: float = 0.0
    succeeded: float = 0.0
    problem: str = ""  # Why the last attempt failed.
    digest: str = ""  # Of the copy that the fields below describe.
    etag: str = ""
    last_modified: str = ""
    form: str = ""  # How the download was read.
    credit: str = ""
    data_date: float = 0.0  # When the location database was made.


def own_folder() -> str:
    return storage.state_path("sets")


def stored_names() -> list[str]:
    """The sets that this user has fetched, or tried to."""
    try:
        return sorted(entry.name for entry in os.scandir(own_folder()) if entry.is_dir())
    except FileNotFoundError:
        return []


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: {error.strerror}; make sure that {own_folder()} is writable and has free space") from None


def locked() -> AbstractContextManager[None]:
    """Makes writers take turns. Readers need no lock, because every file is replaced by a rename."""
    return locks.held("update", "another `alfwrapper update`")


def _key(source: Source) -> str:
    identity = json.dumps([source.key, source.value, source.select, source.match])
    return f"{source.key.lower()}-{sha256(identity.encode()).hexdigest()[:24]}"


def digest_of(rows: bytes) -> str:
    return sha256(rows).hexdigest()


class Stored:
    """The files of one source. They are in this user's store, unless `folder` names another."""

    def __init__(self, definition: Definition, source: Source, folder: str = "") -> None:
        stem = f"{folder or own_folder()}/{definition.name}/{_key(source)}"
        self._definition_path = definition.path
        self._state_path = f"{stem}.json"
        self.path = f"{stem}.txt"
        fields: dict[str, Any] = {}
        with suppress(storage.LaterVersion):  # require_known_version() reports it.
            fields = storage.read_record(self._state_path, VERSION)[0]
        defaults = State()._asdict()
        self.state = State(
            **{name: fields[name] for name in defaults if isinstance(fields.get(name), type(defaults[name]))}
        )

    @property
    def exists(self) -> bool:
        return os.access(self.path, os.R_OK)

    def digest(self) -> str:
        """What the copy's header says, or the empty string if there is no usable header."""
        with suppress(OSError, ValueError), open(self.path, "rb") as file:
            header = file.readline(200)
            if header.startswith(_HEADER):
                return header[len(_HEADER) :].strip().decode()
        return ""

    def rows(self) -> bytes | None:
        """The copy without its header, or None if it is missing or damaged."""
        with suppress(OSError), open(self.path, "rb") as file:
            header, rows = file.readline(200), file.read()
            if header == _HEADER + f"{digest_of(rows)}\n".encode():
                return rows
        return None

    def require_known_version(self) -> None:
        storage.read_record(self._state_path, VERSION)
        with suppress(OSError), open(self.path, "rb") as file:
            if (found := re.match(rb"# alfwrapper stored list, version (\d+),", file.readline(200))) and int(
                found[1]
            ) > VERSION:
                raise storage.LaterVersion(self.path, int(found[1]))

    def _mode(self) -> int:
        """A private set's addresses stay private."""
        with suppress(OSError):
            if os.stat(self._definition_path).st_mode & 0o004:
                return 0o644
        return 0o600

    def write_rows(self, rows: bytes) -> None:
        with _writing(self.path):
            storage.write_whole(self.path, _HEADER + f"{digest_of(rows)}\n".encode() + rows, self._mode())

    def write_state(self, state: State) -> None:
        self.require_known_version()
        with _writing(self._state_path):
            storage.write_record(self._state_path, VERSION, state._asdict(), mode=self._mode())
        self.state = state
        with suppress(FileNotFoundError):
            os.chmod(self.path, self._mode())


def newest(definition: Definition, source: Source) -> Stored:
    """A user's own copy, or root's if that is newer. So a service with User= needs no store of its own."""
    own = Stored(definition, source)
    if own_folder() != SYSTEM_FOLDER:
        shared = Stored(definition, source, SYSTEM_FOLDER)
        if shared.exists and (not own.exists or shared.state.succeeded > own.state.succeeded):
            return shared
    return own


def remove_unused(definition: Definition) -> None:
    """Remove the files of sources that left the set long ago."""
    folder = f"{own_folder()}/{definition.name}"
    used = {_key(source) for source in definition.fetched_sources}
    with suppress(OSError):
        for name in os.listdir(folder):
            key = name.removesuffix(".json")
            is_unused = key not in used and re.fullmatch(r"[a-z]+-[0-9a-f]{24}", key)
            if is_unused and os.stat(f"{folder}/{name}").st_mtime < time.time() - _KEEP_UNUSED:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{key}.txt")
                os.unlink(f"{folder}/{name}")
