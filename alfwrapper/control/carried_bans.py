"""Bans that are not kept end at a restart, but not at one that `protect` makes for its own reasons."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..enforce import running
from ..enforce.stored import database, kept, ledger
from ..enforce.stored.claims import Add, Claims
from ..errors import Error, warn
from ..rules.model import DENY
from .apply import locked


def _lend(owner: kept.Identity, claims: Claims) -> tuple[Claims, Claims]:
    """Store the bans as if they were kept. Returns the rows that were there, and the bans."""
    bans = {each: [claim for claim in claims[each] if claim.listing == DENY and not claim.is_kept] for each in claims}
    if not (bans := {each: found for each, found in bans.items() if found}):
        return {}, {}
    with database.on_disk(writing=True) as store:
        before, after = kept.read(store, owner, bans), Claims()
        for each, found in bans.items():
            after[each] = before.setdefault(each, [])
            for ban in found:
                after[each] = Add(ban._replace(is_kept=True)).apply(each, after[each])
        kept.write(store, owner, after)
        store.commit()
    return before, bans


@contextmanager
def across_restart(unit: str) -> Iterator[None]:
    """So the new filter has them before its first packet. If this process is killed, they stay kept."""
    before, bans = Claims(), Claims()
    try:
        with locked(), suppress(running.NoSuchFilter):
            loaded = running.find(unit).loaded
            owner, claims = kept.identity(loaded), ledger.read(loaded)
            before, bans = _lend(owner, claims)
    except Error as error:
        warn(f"bans that are not kept end with this restart: {error}")
    try:
        yield
    finally:
        if bans:
            with suppress(Error), locked(), database.on_disk(writing=True) as store:
                rows = kept.read(store, owner, bans)  # Other commands may have changed them meanwhile.
                for each, found in rows.items():
                    lent = {ban[:2] for ban in bans[each]}
                    found[:] = [c for c in found if c[:2] not in lent] + [c for c in before[each] if c[:2] in lent]
                kept.write(store, owner, rows)
                with suppress(running.NoSuchFilter):
                    for new in running.find_all(unit):
                        ledger.Ledger(store, new.loaded, claims)  # It records their tags.
                store.commit()
