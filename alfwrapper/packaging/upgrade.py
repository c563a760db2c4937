"""As a program: prepares units for their first start after an upgrade.

It restarts nothing, and a failure is only a warning.
A new version cannot use the old one's compiled filters, and no start should have to compile.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob

from ..bpf import stock
from ..bpf.own_filter import require_trusted
from ..control.new_rules import precompile
from ..control.protect import drop_ins, migration, socket_unit, storage, trials
from ..enforce.stored import last_good
from ..enforce.stored.copies import Copies
from ..errors import Error, collected_warnings, printable, warn
from ..rules.model import Policy
from ..systemd import calls, checks, names, search, steering
from ..systemd.manager import UnitProperties, systemctl
from ..systemd.origin import Origin
from ..systemd.units import NoSuchUnit, Unit, folders


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        warn(f"{consequence}: {error}")


def _units_that_mention_us() -> list[str]:
    """With the enabled instances of each template."""
    search_path = folders(user=False)
    found = {each.unit for each in search.files_in(search_path) if each.unit.endswith((".socket", ".service"))}
    links = (
        path for folder in search_path for kind in ("wants", "requires") for path in glob(f"{folder}/*.{kind}/*@*")
    )
    found.update([name for name in map(os.path.basename, links) if names.template(name) in found])
    return sorted(name for name in found if not name.endswith(("-.socket", "-.service")))


def _save_rules(name: str, policy: Policy) -> None:
    """Earlier releases kept no copy of a unit's rules. With one, no start is stopped by rules that are now refused."""
    for problem in policy.files.problems:
        warn(f"{name}: {problem.replace('started', 'it will start', 1)}")
    if (copies := Copies(name)).has_started and not copies.rules():
        copies.save(policy)
        for entry in [each for part in policy.sections for each in part.addresses if each.is_inherited][:1]:
            warn(f"{entry.rule} will also hold on the ports that have a section; exempt addresses there with Trust=")


def _require_dry_run_taken(socket: Unit) -> None:
    service = Unit(socket.service, user=False)
    if not any("ALFWRAPPER_DRY_RUN=yes" in line.value for line in service.values("Service", "Environment")):
        for line in service.values("Service", "ExecStart"):
            if calls.parse(line).words[:2] == ("run", "--"):
                raise Error(f"{line.place}: `run` now refuses a dry run; write `run --dry-run --`, or remove DryRun=")


def _precompile(name: str) -> None:
    unit = Unit(name, user=False)
    checks.require_no_accepting_socket(unit)
    if "@." in name:
        return
    with suppress(Error):  # 0.1.0 left no mark on the units that it had started.
        if os.path.isdir("/run/systemd/system") and not Copies(name).has_started and UnitProperties(name).active:
            Copies(name).forget_rules()
    # The socket of a protected service gets that service's rules.
    lenders = [drop_ins.owner(path) for path in unit.paths if path.endswith(".service.conf")]
    if not (unit.rule_lines() or lenders):
        return
    source = unit.name if unit.rule_lines() else lenders[0]
    with collected_warnings():  # The unit's start reports them.
        policy = last_good.read(Origin([], unit=source), source)
    _save_rules(source, policy)
    if policy.filter:
        require_trusted(policy, steering.service_user(unit))
    if unit.name.endswith(".socket"):
        socket_unit.precompile(policy, checks.addresses(unit), is_guarded=not unit.accepts)
        if any(part.dry_run for part in policy.parts):
            _require_dry_run_taken(unit)
    else:
        precompile(policy, ["cgroup"])


def main() -> int:
    with _only_warning("the stock filters were not compiled, so the first start has to"):
        stock.compile_all()
    with _only_warning("the drop-ins of `protect` were not updated"), trials.locked():
        has_changed = False
        for path in storage.every():
            with _only_warning(f"{path} was not updated"):
                if migration.migrate(path):
                    has_changed = True
                    print(printable(f"alfwrapper: updated {path}"))
        if has_changed and os.path.isdir("/run/systemd/system"):
            systemctl("daemon-reload")
    for name in _units_that_mention_us():
        with _only_warning(f"the next start of {name} may fail"), suppress(NoSuchUnit):
            _precompile(name)
        with _only_warning(f"{name} is unsafe"), suppress(NoSuchUnit):
            steering.require_none_in(Unit(name, user=False))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
