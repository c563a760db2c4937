"""The user's own C filter: compiled, with its maps created and filled, and reloaded when Set= changes."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import blake2b

from ..errors import CompileError, Error, NeedsRestart, warn
from ..kernel import bpf, privileges, processes, sockets
from ..rules.model import Policy
from ..systemd import own_unit
from . import c_values, layouts, own_maps, set_entries
from .compiler import Compiled, Table, compile_filter
from .compiler.source import Source, locate
from .kernel_filter import KernelFilter, frozen, kernel_name
from .own_maps import Description, OwnMap

_NEED_A_DAEMON = (3, 4, 12, 13)  # Maps of programs, of perf events and of maps.


def _source(policy: Policy) -> Source:
    return Source(locate(policy.filter), {})


def _digest(content: object) -> str:
    return blake2b(ascii(content).encode(), digest_size=16).hexdigest()


def digest(policy: Policy) -> str:
    """Changes when the source or a Set= does. Running filters are labelled with it, so its input must stay the same."""
    return _digest((_source(policy).text, [entry[:3] for entry in policy.sets]))


def require_trusted(policy: Policy, user: str) -> None:
    """For a unit whose program runs as `user`. Nobody watches such a start, so a service must not choose the code."""
    if os.geteuid() == 0:
        from ..systemd.steering import require_trusted_filter

        require_trusted_filter([locate(policy.filter)], user)
        require_trusted_filter({path for path, _ in _source(policy).origins}, user)


def _source_digest(source: Source) -> str:
    """Without our own headers, so that an upgrade of them does not stop a reload."""
    return _digest(source.users_lines())


class OwnFilter:
    def __init__(
        self, policy: Policy, variants: list[str], index_of: c_values.InterfaceIndex = socket.if_nametoindex
    ) -> None:
        source = _source(policy)
        path = source.path
        self.digest = digest(policy)
        self.compiled = {variant: compile_filter(path, {"ALF_TCP": int(variant == "tcp")}) for variant in variants}
        for fault in dict.fromkeys(fault for compiled in self.compiled.values() for fault in compiled.faults()):
            if not (own_unit.name() or own_unit.socket_name()):  # A unit may have run with it before an upgrade.
                raise CompileError(fault)
            policy.files.problems.append(problem := f"{fault}; until then, packets that get there are dropped")
            warn(problem)
        tables: dict[str, Table] = {}
        for compiled in self.compiled.values():
            for name, table in compiled.tables.items():
                if table.shape.type in _NEED_A_DAEMON:
                    raise Error(f"{path}: {name} holds programs, events or maps, which needs a daemon; use another map")
                if tables.setdefault(name, table) != table:
                    raise Error(f"{path}: {name} differs between TCP and UDP; declare it outside #if ALF_TCP")
        self._entries = set_entries.parse(policy, source, tables, index_of)
        self.maps = {name: OwnMap(name, table, bpf.Map.create("own", table.shape)) for name, table in tables.items()}
        ids = {name: own.map.id for name, own in self.maps.items()}
        self.description = Description(_source_digest(source), tables, ids)

    def fill(self, loaded: KernelFilter) -> list[bpf.Map]:
        """Put the Set= entries into the maps, and give a new filter its records of them. Returns the maps."""
        record = loaded.maps["own_sets"] = bpf.Map.create(kernel_name(loaded.owner, "own_sets"), own_maps.RECORD_SHAPE)
        loaded.maps["own_types"] = frozen(loaded.owner, "own_types", self.description.fields())
        entries = ((name, key, entry) for name, keys in self._entries.items() for key, entry in keys.items())
        own_maps.apply([own_maps.Change(self.maps[name], key, entry) for name, key, entry in entries], record)
        own_maps.write_pause(loaded["pause"], False, self.digest)
        return [own.map for own in self.maps.values()]

    def code(self, variant: str) -> tuple[Compiled, bytes]:
        compiled = self.compiled[variant]
        return compiled, compiled.patched({name: own.map.fd for name, own in self.maps.items()})


@contextmanager
def _paused(loaded: KernelFilter, changes: list[own_maps.Change], new_digest: str) -> Iterator[None]:
    record, pause, old_table = loaded["own_sets"], loaded["pause"], loaded["rules"].get(layouts.FIRST)
    was_paused, old_digest = own_maps.read_pause(pause)

    def resume() -> None:
        own_maps.write_pause(pause, False, new_digest)

    def take_back() -> None:
        own_maps.undo(changes, record)
        own_maps.write_pause(pause, was_paused, old_digest)

    def follow_the_table() -> None:
        if own_maps.read_pause(pause)[0]:
            (take_back if loaded["rules"].get(layouts.FIRST) == old_table else resume)()

    with processes.if_killed(follow_the_table):
        own_maps.write_pause(pause, True, old_digest)
        try:
            sockets.wait_for_packets_in_flight()
            own_maps.apply(changes, record)
            yield
        except BaseException:
            take_back()
            raise
        resume()


def reloading(loaded: KernelFilter, policy: Policy) -> AbstractContextManager[None]:
    """Plans how to bring a running filter's maps in line with Set=. Swap the stock rules inside the block.

    What a mix of old and new entries would admit is up to the user's code. So while they change, the C filter is
    paused, and drops everything. If the change or the block fails, the old entries are put back. If this process is
    killed, a child of it gives the filter the entries that belong to its table.
    """
    description = Description.read(loaded) if loaded.label.own_filter else None
    source = _source(policy) if policy.filter else None
    if not (description and source and _source_digest(source) == description.source_digest):
        raise NeedsRestart(f"{loaded.label.name}: the socket must be restarted for a change to Filter= or its source")
    (was_paused, old_digest), new_digest, changes = own_maps.read_pause(loaded["pause"]), digest(policy), []
    is_same = new_digest == old_digest and not was_paused
    # With the same Set= lines, it only puts back what `map` has changed. Whoever cannot open the maps need not.
    if not is_same or privileges.has(privileges.SYS_ADMIN):
        entries = set_entries.parse(policy, source, description.tables)
        changes = own_maps.plan(description.open(loaded), loaded["own_sets"], entries, rewrite_all=was_paused)
    return nullcontext() if is_same and not changes else _paused(loaded, changes, new_digest)
