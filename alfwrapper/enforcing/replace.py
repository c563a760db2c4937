"""New rules for a running filter, in one swap."""

from __future__ import annotations

from ..errors import Error
from ..loading.table import Image
from ..policy.model import KINDS, Policy
from ..state import keeper_record, live, notes
from ..state.report import endpoint
from ..state.running import Running


def _require_no_restart(running: Running, policy: Policy) -> None:
    label = running.loaded.label
    needs = [f"the first {KINDS[kind]}=" for kind in policy.kinds if kind not in label.kinds]
    if policy.filter or label.own_filter:
        from ..loading.own_filter import digest

        if not policy.filter or digest(policy) != label.own_filter:
            needs.append("a change to Filter=, its source or Set=")
    if needs:
        raise Error(f"{running.name}: the socket must be restarted for {' and '.join(needs)}")


def replace(running: Running, policy: Policy, image: Image) -> None:
    """Live entries, grants, counters and connections stay. The caller holds the lock."""
    loaded = running.loaded
    _require_no_restart(running, policy)
    table = running.way.table(image.pages)
    image.write(table)
    if keeper_record.is_missing(loaded):
        from .keeping import Keeping

        Keeping(running.way, loaded, list(map(endpoint, running.sockets))).start()
    live.drop_void_grants(loaded, notes.read(loaded))  # In case the last writer died before it got this far.
    loaded.swap(table)
    live.drop_void_grants(loaded, notes.read(loaded))
