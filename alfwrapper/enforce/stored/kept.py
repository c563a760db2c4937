"""Entries made with --keep: where they are stored, which filter gets them, and putting them back."""

from __future__ import annotations

import os
import socket
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

from ...bpf.kernel_filter import KernelFilter
from ...errors import Error, warn
from .. import files, metadata

if TYPE_CHECKING:
    from .claims import Claims

_SO_NETNS_COOKIE = 71
_NAMED_NAMESPACES = "/run/netns"


class Identity(NamedTuple):
    """What a filter has in common with the one that follows it after a restart. Each user has a separate store."""

    unit: str
    name: str  # Empty if the rules are the unit's. Its filters share their entries, whichever names were free.
    namespace: str  # Empty in a unit, which may get a new network namespace at each start.
    names: frozenset[str] = frozenset()  # What a command may call the filter.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.unit, self.name, self.namespace


def path() -> str:
    """A user's shell and services must agree on it, so a service's own StateDirectory= is the last resort."""
    folder = files.lasting_folder()
    if os.geteuid() != 0:
        if state_home := os.environ.get("XDG_STATE_HOME"):
            folder = f"{state_home}/alfwrapper"
        elif os.path.isdir(home := os.path.expanduser("~")) and os.stat(home).st_uid == os.geteuid():
            folder = f"{home}/.local/state/alfwrapper"
    return f"{folder}/kept-entries.sqlite"


def boot_id() -> str:
    """Empty where ProcSubset= hides it."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def namespace() -> str:
    """A name for this network namespace that outlasts a reboot, if the namespace itself does."""
    try:
        # Unlike /proc/1/ns/net, any user may look at this file, and each namespace has its own.
        if os.stat("/proc/1/net/dev").st_ino == os.stat("/proc/thread-self/net/dev").st_ino:
            return "host"
    except OSError:
        return "host"
    own = os.stat("/proc/thread-self/ns/net")
    with suppress(OSError):
        for name in sorted(os.listdir(_NAMED_NAMESPACES)):
            if os.path.samestat(own, os.stat(f"{_NAMED_NAMESPACES}/{name}")):
                return f"netns {name}"
    with socket.socket(socket.AF_UNIX) as sock:  # A namespace's inode is used again, and its cookie is not.
        return f"unnamed {boot_id()} {sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8).hex()}"


def identity(loaded: KernelFilter, unit: str | None = None) -> Identity:
    known = metadata.read(loaded)
    unit = known.unit if unit is None else unit
    names = frozenset(filter(None, (loaded.label.name, unit)))
    if unit and (source := known.origin.unit):
        return Identity(source, "", "", names | {source, source.removesuffix(".service")})
    return Identity(unit, loaded.label.name, "" if unit else namespace(), names)


def read(loaded: KernelFilter, unit: str | None = None) -> Claims:
    """The unexpired claims that are stored for a filter."""
    if loaded.owner != os.geteuid() or not os.path.exists(path()):
        return {}
    from .kept_store import Store

    with closing(Store(writing=False)) as store:
        return store.read(identity(loaded, unit))


def problems(loaded: KernelFilter) -> list[str]:
    try:
        read(loaded)
    except Error as error:
        return [f"its kept entries cannot be read: {error}"]
    return []


def restore(loaded: KernelFilter, unit: str) -> None:
    """Give a new filter its kept entries. Call it after its table is written, and before it is attached."""
    try:
        if stored := read(loaded, unit):
            from .. import live
            from .claims import entry_of

            entries = {target: entry_of(claims) for target, claims in stored.items()}
            live.set_stamp(loaded, live.RESTORED)
            live.put(loaded, {target: entry for target, entry in entries.items() if live.fits(loaded, target)})
    except (Error, OSError) as error:
        warn(f"{loaded.label.name} starts without all of its kept entries: {error}")
