"""What our units do before and after a container starts, and before and after Docker does."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Iterator
from contextlib import suppress

from ...containers.model import Container, Gone, Inspected
from ...containers.runtime import Runtime
from ...enforce.targets.container import filters_inside
from ...errors import Error
from ...files import locks
from ...kernel import cgroups, sockets
from ...systemd import manager
from ..apply import Caution
from ..hooks.future_cgroup import folder_name
from . import filtering, gate, records, runtimes
from .runtimes import DOCKER, DockerService

_GATE_SECONDS = 120  # Docker's own unit would wait for ever.
_START_SECONDS = 540  # Among many, the rest of a start can take minutes. Our unit may run for ten.
_CUT_OFF = {"alfwrapper.deny": "any", "alfwrapper.connect-deny": "any"}


def _runtime_of(scope: str) -> tuple[Runtime, str] | None:
    """None for a scope that only has such a name, as a build step's has."""
    found = re.fullmatch(r"(docker|libpod)-([0-9a-f]{64})", scope)
    return (runtimes.by_name(found[1]), found[2]) if found else None


def _future_cgroup(scope: str) -> str:
    """Its slice may not have started yet either."""
    words = manager.show([scope], "Slice")[0]["Slice"].removesuffix(".slice").split("-")
    slices = [f"{'-'.join(words[:count])}.slice" for count in range(1, len(words) + 1)] if any(words) else []
    return cgroups.folder_of("/" + "/".join(map(folder_name, (*slices, scope))))


def _starting_in_docker(runtime: Runtime, identifier: str) -> Container:
    service, last = DockerService.now(), records.read(identifier)
    if service.state == "activating":  # Without a record, nothing passes until Docker can be asked.
        found = last or Container(DOCKER, identifier, identifier[:12], _CUT_OFF, {})
    else:
        found = runtime.starting(identifier)._replace(ports=last and last.ports)
        found = found._replace(obstacle=found.obstacle or (last.obstacle if last else ""))
    if not (service.cgroup and gate.is_on(service.cgroup)) and filtering.origin_of(found).settings():
        raise Error("Docker's proxy would let everyone in; run `alfwrapper protect --containers`")
    return found


def before_start(scope: str) -> None:
    if scope == DOCKER:
        signal.alarm(_GATE_SECONDS)
        gate.close(DockerService.now().cgroup)
        return
    if not (owner := _runtime_of(scope)):
        return
    runtime, identifier = owner
    try:
        container = _starting_in_docker(*owner) if runtime.name == DOCKER else runtime.starting(identifier)
    except Gone:  # It is one of Docker's plugins.
        return
    except Error as error:
        raise Error(f"the container {identifier[:12]} is not started: {error}") from None
    os.makedirs(path := _future_cgroup(container.scope), 0o755, exist_ok=True)
    try:
        filtering.put(container, path, [], Caution.STARTING)
    except Error as error:
        cgroups.remove(path)
        raise Error(f"the container {container.name} is not started: {error}") from None


def _finish(runtime: Runtime, identifier: str, docker: str) -> None:
    """systemd starts no second run of our unit while one lasts, so this one also sees to a restart meanwhile."""
    done = None
    while (found := runtime.inspect(identifier)) != done:
        if runtime.name == DOCKER:
            records.write(found.container)
        if not found.pid:
            return
        try:
            # The runtime gives up on a start that waits too long. So of many that have started, one at a time queues.
            with locks.held("containers"):
                filtering.put_on(found, docker, Caution.STARTING)
        except filtering.Unenforceable as error:
            runtime.stop(identifier)
            raise Error(f"the container {found.container.name} is stopped: {error}") from None
        done = found


def _without_labels(found: Inspected) -> Inspected:
    return found._replace(container=found.container._replace(labels={}, image_labels={}))


def _close_if_unfiltered(found: Inspected, docker: str) -> None:
    """A running container whose labels are refused counts as one without rules, which a closed machine closes."""
    with suppress(Error, OSError):
        if (path := filtering.cgroup_of(found)) and not filters_inside(path):
            filtering.put_on(_without_labels(found), docker, Caution.FORCED)


def put_on_all(runtime: Runtime, ignores_labels: bool = False) -> Iterator[str]:
    """Yields what went wrong with each running container. None is stopped."""
    service = DockerService.now() if runtime.name == DOCKER else DockerService("", "", 0)
    # These are listed first. One that is for a container then shows among the ports below, as `inspect` waits.
    own = gate.closed_sockets(service.cgroup) if service.cgroup else []
    published = set[int]()
    for found in runtime.every():
        published.update(port.slot for port in found.container.ports or () if found.pid)
        if runtime.name == DOCKER:
            records.write(found.container)
        try:
            if found.pid:
                filtering.put_on(_without_labels(found) if ignores_labels else found, service.cgroup, Caution.FORCED)
        except (Error, OSError) as error:
            yield f"the container {found.container.name}: {error}"
            _close_if_unfiltered(found, service.cgroup)
    if own:  # Such as Docker's API on a TCP port.
        held = sockets.open_in(service.pid)
        gate.open_for(
            service.cgroup, (each.cookie for each in own if each.inode in held and each.slot not in published)
        )


def after_start(scope: str) -> None:
    if not (owner := (runtimes.by_name(DOCKER), "") if scope == DOCKER else _runtime_of(scope)):
        return
    runtime, identifier = owner
    runtime.inspect_timeout = _START_SECONDS
    service = DockerService.now() if runtime.name == DOCKER else None
    if service and not service.pid:  # A question would start it again.
        return
    if service:
        records.keep_only(runtime.identifiers)
    if identifier:
        with suppress(Gone):
            _finish(runtime, identifier, service.cgroup if service else "")
    elif problems := list(put_on_all(runtime)):
        raise Error("; also ".join(problems))
