"""The part of allow, deny and forget that goes to the store of kept entries."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing

from ..bpf import layouts
from ..enforce import live
from ..enforce.live import Target
from ..enforce.running import RunningFilter
from ..enforce.stored import kept
from ..enforce.stored.claims import Add, Edit
from ..enforce.stored.database import DatabaseError
from ..enforce.stored.kept_store import Store
from ..errors import Error


def _apply(store: Store, owner: kept.Identity, targets: Collection[Target], edit: Edit) -> set[Target]:
    before = store.read(owner, targets)
    after = {target: edit.apply(target, before.get(target, [])) for target in targets}
    if altered := {target: claims for target, claims in after.items() if claims != before.get(target, [])}:
        store.write(owner, altered)
    return set(altered)


def plan(
    stack: ExitStack, filters: Sequence[RunningFilter], targets: Collection[Target], edit: Edit, warnings: list[str]
) -> tuple[Store | None, set[Target]]:
    """Returns the store to commit, if it is involved, and the targets that the edit alters in it."""
    members = [kept.identity(each.loaded) for each in filters if each.is_own]
    is_needed = edit.claim.is_kept if isinstance(edit, Add) else os.path.exists(kept.path())
    if not members or not is_needed:
        return None, set()
    try:
        store = stack.enter_context(closing(Store(writing=True)))
        for owner in members if isinstance(edit, Add) else ():
            store.register(owner)
        owners = {owner.key: owner for owner in members}.values()
        return store, {target for owner in owners for target in _apply(store, owner, targets, edit)}
    except DatabaseError as error:
        if isinstance(edit, Add):
            raise
        # A full disk must not keep an admin from lifting a ban.
        warnings.append(f"only the running filter was changed, so a kept entry may return: {error}")
        return None, set()


def change_stopped(name: str, targets: Collection[Target], edit: Edit) -> set[Target] | None:
    """Returns the targets that the edit alters, or None if nothing was ever kept under this name."""
    if not os.path.exists(kept.path()):
        return None
    with closing(Store(writing=True)) as store:
        if not (owners := store.named(name)):
            return None
        if len(owners) > 1:
            units = ", ".join(sorted(each.unit or "no unit" for each in owners))
            raise Error(f"{name}: several stopped filters had this name ({units}); give the unit, or start the filter")
        altered = _apply(store, owners[0], targets, edit)
        if isinstance(edit, Add) and store.count(owners[0]) > layouts.MAX_LIVE:
            raise Error(live.FULL)
        store.commit()
        return altered
