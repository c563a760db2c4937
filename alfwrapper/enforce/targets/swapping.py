"""New rules for a running filter, in one swap."""

from __future__ import annotations

from ...bpf.image import TableImage
from ...errors import Error
from ...kernel import links
from ...rules.model import Policy
from ...rules.table import RULES
from .. import live, metadata
from ..keeper import record
from ..running import RunningFilter
from . import creation


def _title(policy: Policy, kind: str) -> str:
    key = next(key for part in policy.parts for key, rule in part.rules.items() if rule.kind == kind)
    return f"{key}=" if key in RULES else "section for ports"


def _unmatchable_names(running: RunningFilter, policy: Policy) -> list[str]:
    """An earlier version's filter knows only an interface's main name, so it would drop everything."""
    named = {name for part in policy.parts for name in (*part.interfaces, *part.trusted_interfaces)}
    is_old = "altnames" not in running.loaded
    return sorted(name for name in named if is_old and (link := links.by_name(name)) and link.name != name)


def require_no_restart(running: RunningFilter, policy: Policy) -> None:
    """A socket's program is locked, so it cannot gain the code for another kind of rule."""
    label = running.loaded.label
    missing = [kind for kind in policy.kinds if kind not in label.kinds]
    if "outgoing" in missing and metadata.read(running.loaded).origin.unit.endswith(".service") and label.cookies:
        missing.remove("outgoing")  # The filter on that service's cgroup enforces those.
    needs = [f"the first {_title(policy, kind)}" for kind in missing]
    if "links" in running.loaded:
        needs += [f"the alternative interface name {name}" for name in _unmatchable_names(running, policy)]
    if needs:
        raise Error(f"{running.name}: the socket must be restarted for {' and '.join(needs)}")


def replace(running: RunningFilter, policy: Policy, image: TableImage) -> RunningFilter:
    """Live entries, grants, counters and connections stay. The caller holds the lock."""
    if renewed := running.target.renew(running, policy, image):
        return renewed
    loaded = running.loaded
    require_no_restart(running, policy)
    table = running.backend.table(image.pages)
    image.write(table)
    if record.is_missing(loaded):
        served = [entry.endpoint for entry in running.listeners]
        guarded = next((each.path for each in loaded.attachments if each.guard), "")
        if keeper := creation.prepare_keeper(
            running.backend, loaded, served, metadata.read(loaded).origin.unit, guarded
        ):
            keeper.start()
    live.drop_void_grants(loaded, metadata.read(loaded))  # In case the last writer died before it got this far.
    if policy.filter or loaded.label.own_filter:
        from ...bpf.own_filter import reloading

        with reloading(loaded, policy):
            loaded.swap(table)
    else:
        loaded.swap(table)
    live.drop_void_grants(loaded, metadata.read(loaded))
    return running
