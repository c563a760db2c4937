"""What `update` keeps on disk. Each set has a folder, with two files for each fetched source:

KEY.txt    the last good copy, a plain list under one header line; written only when the list changes
KEY.json   when the source was last tried, and what came of it

KEY is a digest of the source with its selection, so an edited source never gets another's copy.
The folder .location holds the downloaded location database, with a record of the same kind.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from glob import escape, glob
from hashlib import sha256
from typing import Any, NamedTuple

from ...errors import Error
from ...files import locks, storage
from .. import lists
from ..prefixes import MAX_ENTRIES
from .definition import SHIPPED_FOLDER, Definition, Source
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
    entries: int = -1  # How many the copy has. Version 0.2.0 did not record it.
    is_sentence: bool = False  # Whether the download was one address among words.
    retry_after: float = 0.0  # For how many seconds after the attempt the server asked to be left alone.
    leaving: dict[str, float] = {}  # noqa: RUF012 (It is never changed.) As in hosts.Addresses.
    url_digest: str = ""
    selection: list[str] = []  # noqa: RUF012


class Copy(NamedTuple):
    rows: bytes  # A prefix on each line.
    verdict: str = ""  # As in AddressList.
    lapsed: tuple[str, ...] = ()  # As in hosts.Addresses.

    def __bytes__(self) -> bytes:
        verdict = f"# verdict {self.verdict}\n" if self.verdict else ""
        return self.rows + (verdict + "".join(f"# lapsed {address}\n" for address in self.lapsed)).encode()

    @property
    def digest(self) -> str:
        return sha256(bytes(self)).hexdigest()

    def entries(self, name: str, limit: int = MAX_ENTRIES) -> lists.AddressList:
        # The comment stands for the header, so that line numbers are those of the file.
        found = lists.parse_list(b"#\n" + self.rows, name, limit, may_be_empty=True)
        found.verdict = self.verdict
        return found


def own_folder() -> str:
    return storage.state_path("sets")


def stored_names() -> list[str]:
    """The sets that this user has fetched, or tried to."""
    try:
        return sorted(entry.name for entry in os.scandir(own_folder()) if entry.is_dir() and entry.name[0] != ".")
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
    sent = [line for line in source.selection if line.startswith("Header")]
    identity = json.dumps([source.key, source.value, source.select, source.match, *sent])
    return f"{source.key.lower()}-{sha256(identity.encode()).hexdigest()[:24]}"


def url_digest(source: Source) -> str:
    return sha256(source.value.encode()).hexdigest()[:24]


def _read_state(path: str) -> State:
    fields: dict[str, Any] = {}
    with suppress(storage.LaterVersion):  # require_known_version() reports it.
        fields = storage.read_record(path, VERSION)[0]
    defaults = State()._asdict()
    state = State(**{name: fields[name] for name in defaults if isinstance(fields.get(name), type(defaults[name]))})
    leaving = {address: time for address, time in state.leaving.items() if isinstance(time, float)}
    return state._replace(leaving=leaving, selection=list(map(str, state.selection)))


class Stored:
    """The files of one source. They are in this user's store, unless `folder` names another."""

    def __init__(self, definition: Definition, source: Source, folder: str = "") -> None:
        folder, name = folder or own_folder(), f"{definition.name}/{_key(source)}"
        self._definition_path = definition.path
        self._state_path = f"{folder}/{name}.json"
        # A failure is recorded here when the store is full or read-only.
        self._spare_path = f"{storage.SYSTEM_RUNTIME}/sets/{name}.json"
        self.path = f"{folder}/{name}.txt"
        self._is_roots = folder == SYSTEM_FOLDER
        self.state = _read_state(self._state_path)
        if self._is_roots and (spare := _read_state(self._spare_path)).attempted > self.state.attempted:
            self.state = spare

    @property
    def exists(self) -> bool:
        return os.access(self.path, os.R_OK)

    def copy(self) -> Copy | None:
        """None if it is missing or damaged."""
        with suppress(OSError), open(self.path, "rb") as file:
            header, body = file.readline(200), file.read()
            if header == _HEADER + f"{sha256(body).hexdigest()}\n".encode():
                rows, _, notes = body.partition(b"#")
                verdict = "".join(re.findall(r"verdict (\w+)", notes.decode()))
                return Copy(rows, verdict, tuple(re.findall(r"lapsed (\S+)", notes.decode())))
        return None

    def require_known_version(self) -> None:
        storage.read_record(self._state_path, VERSION)
        with suppress(OSError), open(self.path, "rb") as file:
            found = re.match(rb"# alfwrapper stored list, version (\d+),", file.readline(200))
            if found and int(found[1]) > VERSION:
                raise storage.LaterVersion(self.path, int(found[1]))

    def _mode(self) -> int:
        """A private set's addresses stay private."""
        with suppress(OSError):
            if os.stat(self._definition_path).st_mode & 0o004:
                return 0o644
        return 0o600

    def write_copy(self, copy: Copy) -> None:
        with _writing(self.path):
            storage.write_whole(self.path, _HEADER + f"{copy.digest}\n".encode() + bytes(copy), self._mode())

    def write_state(self, state: State) -> None:
        self.require_known_version()
        with _writing(self._state_path):
            storage.write_record(self._state_path, VERSION, state._asdict(), mode=self._mode())
            if self.exists:
                os.chmod(self.path, self._mode())
        self.state = state
        if self._is_roots:
            with suppress(OSError):
                os.unlink(self._spare_path)

    def write_failure(self, problem: str, retry_after: float) -> None:
        state = self.state._replace(attempted=time.time(), problem=problem, retry_after=retry_after)
        self.require_known_version()
        try:
            self.write_state(state)
        except Error:
            if self._is_roots:
                with _writing(self._spare_path):
                    storage.write_record(self._spare_path, VERSION, state._asdict(), mode=self._mode())


def _newer(definition: Definition, source: Source) -> Stored:
    own = Stored(definition, source)
    if own_folder() != SYSTEM_FOLDER:
        shared = Stored(definition, source, SYSTEM_FOLDER)
        if shared.exists and (not own.exists or shared.state.succeeded > own.state.succeeded):
            return shared
    return own


def _earlier_form(definition: Definition, source: Source) -> Source | None:
    """The source under which version 0.2.0 stored this one's addresses, if that is another."""
    if source.key == "URL" and definition.path == f"{SHIPPED_FOLDER}/tor-exits.set":
        return Source("URL", "https://check.torproject.org/torbulkexitlist", "")
    if source.key == "Host" and not source.value.isascii():
        with suppress(UnicodeError):
            return source._replace(value=source.value.encode("idna").decode())
    return None


def newest(definition: Definition, source: Source) -> Stored:
    """A user's own copy, or root's if that is newer. So a service with User= needs no store of its own."""
    stored = _newer(definition, source)
    if not stored.exists and (earlier := _earlier_form(definition, source)):
        inherited = _newer(definition, earlier)
        if inherited.exists and inherited.state.entries < 0:
            return inherited
    return stored


def failure(definition: Definition, source: Source) -> State | None:
    """The state after the last attempt, this user's or root's, if that failed."""
    last = max(Stored(definition, source).state, newest(definition, source).state, key=lambda state: state.attempted)
    return last if last.problem else None


def last_selection(definition: Definition, source: Source) -> list[str]:
    """The selection with which this set last fetched the source's URL."""
    states = map(_read_state, glob(f"{escape(own_folder())}/{definition.name}/url-*.json"))
    same = [state for state in states if state.url_digest == url_digest(source)]
    return max(same, key=lambda state: state.succeeded, default=State()).selection


def database() -> tuple[State, str]:
    """The record and the path of the downloaded location database. Both are empty if it is missing or damaged."""
    path = f"{own_folder()}/.location/database"
    with suppress(OSError), open(f"{path}.db", "rb") as file:
        if sha256(file.read()).hexdigest() == (state := _read_state(f"{path}.json")).digest:
            return state, file.name
    return State(), ""


def write_database(data: bytes, facts: State) -> None:
    path = f"{own_folder()}/.location/database"
    storage.read_record(f"{path}.json", VERSION)  # It refuses a later version.
    with _writing(f"{path}.db"):
        storage.write_whole(f"{path}.db", data, 0o644)
        storage.write_record(f"{path}.json", VERSION, facts._replace(digest=sha256(data).hexdigest())._asdict())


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
