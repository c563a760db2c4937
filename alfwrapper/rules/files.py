"""How the files that rules name are read, and how a later change to them is noticed."""

from __future__ import annotations

import os
from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..addresses.prefixes import MAX_ENTRIES
from ..errors import Error
from ..files import ownership
from ..files.text import decode
from . import strangers

if TYPE_CHECKING:
    from ..addresses.lists import AddressList
    from ..addresses.sets import AddressSet
    from ..addresses.sets.definition import Definition
    from ..knock.keys import Key

UNREADABLE = "unreadable"  # The stamp of a file that is missing, or cannot be read.
_MAX_STAMPED_BYTES = 256 << 20  # No larger file can be loaded.
_FEW = 3  # A short list may lose fewer entries than this at once, whatever their share.


def is_stream(path: str) -> bool:
    """Whether it can be read only once, or is another file for each process, as /dev/stdin is."""
    if os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdin", "/proc/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def stamp_of(path: str) -> str:
    """A digest of the content, so that downloading the same feed again is no change."""
    from hashlib import sha256

    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_STAMPED_BYTES:
            digest = sha256()
            with open(path, "rb", opener=ownership.opener) as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            return digest.hexdigest()[:32]
    return UNREADABLE


def list_identity(path: str, how: dict[str, Any]) -> tuple[str, str, str]:
    """One file gives different lists under different Select= and Match= lines."""
    return os.path.abspath(path), how.get("select", ""), how.get("match", "")


def require_verdict(source: str, verdict: str, denies: bool, cause: str = "") -> None:
    """One note can give a list its verdict, so to advise the opposite rule could open a port."""
    if verdict and (verdict == "deny") != denies:
        rule = "a deny rule" if denies else "an allow rule"
        fix = "check that this is the right list, and delete the rows that do not belong in it"
        raise Error(f"{source}: {cause or f'its rows say to {verdict}'}, but this is {rule}; {fix}")


def has_halved(before: int, after: int) -> bool:
    return 2 * after < before and before - after >= _FEW


class Size(NamedTuple):
    """What shows later that a list was cut short."""

    entries: int
    ends_whole: bool  # With a line break, or as compressed files do.
    denies: bool

    def require_not_cut(self, path: str, earlier: Size | None) -> None:
        """An allow list may shrink as it likes, since that admits fewer."""
        if not (earlier and self.denies and self.entries < earlier.entries):
            return
        if (is_halved := has_halved(earlier.entries, self.entries)) or (earlier.ends_whole and not self.ends_whole):
            cause = f"the list shrank from {earlier.entries:,} entries to {self.entries:,}"
            cause += "" if is_halved else ", and its last line is unfinished"
            raise Error(f"{path}: {cause}; restore it, or if that is right, use --force")


def ends_whole(path: str) -> bool:
    with suppress(OSError):
        if not is_stream(path):
            with open(path, "rb", opener=ownership.opener) as file:
                file.seek(-1, os.SEEK_END)
                return not file.read(1).decode("latin-1").isprintable()
    return True


class FileReader:
    """Reads each file as it is now, and fails if it is broken.

    `loaded` are the paths that these rules have read before. Deleting such a key, or the last address in such an allow
    list, revokes it. `purpose` tells apart the sets of rules that one unit has: a program's name, or an interface's.
    """

    def __init__(self, loaded: Container[str] = (), purpose: str = "") -> None:
        self._loaded, self.purpose = loaded, purpose
        self.stamps: dict[str, Any] = {}  # By path: what tells later whether the file has changed.
        self.sizes: dict[str, Size] = {}
        self.problems: list[str] = []  # What the reader has put up with.
        self.used: dict[tuple[str, str, str], AddressList] = {}  # The lists, by identity.
        self.replaced: set[tuple[str, str, str]] = set()  # Those that are copies.

    def stamp(self, path: str) -> None:
        """Call it before reading the file, so that a change during the reading counts as a later one."""
        if os.path.abspath(path) not in self.stamps and not is_stream(path):
            self.stamps[os.path.abspath(path)] = stamp_of(path)

    def read_list(self, path: str, limit: int, denies: bool, **how: Any) -> AddressList:
        from ..addresses import lists

        self.stamp(path)
        identity = list_identity(path, how)
        try:
            entries = lists.read_list(path, limit, denies=denies, **how)
        except lists.EmptyList as empty:
            # A failed download leaves a blank file, and a feed whose format has changed leaves nothing to select.
            is_revoked = empty.has_commented_address or (identity[0] in self._loaded and not empty.is_blank)
            if denies or any(identity[1:]) or not is_revoked:
                raise
            entries = lists.AddressList(path, limit)
            entries.warn("no address is left in it, so it lets nobody in", 0, 0)
        require_verdict(path, entries.verdict, denies, entries.verdict_cause)
        if not denies and (prefix := strangers.covering(entries.codes)):
            raise Error(f"{entries.place(entries.line_of(prefix) or 0)}: {strangers.in_a_list(prefix)}")
        self.sizes[identity[0]] = Size(len(entries), ends_whole(path), denies)
        self.used[identity] = entries
        return entries

    def use_copy(self, identity: tuple[str, str, str], codes: Any, size: Size | None) -> AddressList:
        """`codes` stand in for a list's file. They have been through JSON."""
        from ..addresses.lists import AddressList

        entries = self.used[identity] = AddressList(identity[0])
        for version, each in codes.items():
            entries.extend(int(version), each, [0] * len(each))
        self.sizes.pop(identity[0], None)
        self.sizes.update({identity[0]: size} if size else {})
        self.replaced.add(identity)
        return entries

    def read_set(self, name: str, denies: bool, definition: Definition | None = None) -> AddressSet:
        from ..addresses.sets import read_set

        found = read_set(name, MAX_ENTRIES, partial(self.read_list, denies=denies), definition)
        if denies and not found.definition.sources and found.definition.warnings:
            found.doubts += [f"{cause}; restore a source, or add MayBeEmpty=yes" for cause in found.definition.warnings]
        return found

    def read_key(self, path: str) -> Key | None:
        """None leaves the key out."""
        from ..knock import keys

        self.stamp(path)
        try:
            return keys.read(path)
        except Error:
            if os.path.abspath(path) not in self._loaded or not _holds_no_key(path):
                raise
        self.problems.append(f"the key in {path} is gone, so its knocks are refused; take it out of the rules")
        return None


def _holds_no_key(path: str) -> bool:
    """It was deleted, emptied or commented out."""
    try:
        with open(path, "rb", opener=ownership.opener) as file:
            return all(line.strip()[:1] in ("", "#", ";") for line in decode(file.read(4096)).splitlines())
    except OSError as error:
        return isinstance(error, FileNotFoundError)
