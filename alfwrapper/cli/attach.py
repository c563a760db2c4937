from __future__ import annotations

import argparse
import os

from ..addresses import values
from ..control import lockout
from ..control.apply import Caution
from ..control.hooks import attaching
from ..control.new_rules import set_rules
from ..enforce.targets.adoption import OpenSockets
from ..enforce.targets.base import Job, Name
from ..enforce.targets.cgroup import Cgroup
from ..errors import Error, printable, say, warn
from ..kernel import cgroups, diag, processes, sockets
from ..systemd import machine_unit, names, own_unit, search
from ..systemd.origin import PORTS
from . import arguments as shared

# Which of these are given decides what is attached.
_CHOICES = ("unit", "cgroup", "pid", "machine", "container", "verify", "before_start", "after_start", "name", "flags")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --unit UNIT [--verify | --before-start | --after-start]\n"
        "       %(prog)s --cgroup PATH [--name NAME] [--force] [--port PORTS] RULES\n"
        "       %(prog)s --pid PID --port PORT [--name NAME] [--force] RULES\n"
        "       %(prog)s --machine [--force]\n"
        "       %(prog)s --container SCOPE (--before-start | --after-start)"
    )
    add = parser.add_argument
    add("--unit", type=shared.filled, metavar="UNIT", help="a socket unit or a service, with an [X-Alfwrapper] section")
    add("--verify", action="store_true", help="fail unless the socket unit's sockets are filtered already")
    add(
        "--before-start",
        action="store_true",
        help="filter a service that is about to start, as alfwrapper@.service does",
    )
    add("--after-start", action="store_true", help="remove that filter again if the service did not start")
    add("--machine", action="store_true", help="put the rules of `protect --machine` on, as a boot does")
    text = "a container's scope, or docker, as the units of `protect --containers` give it"
    add("--container", type=shared.filled, metavar="SCOPE", help=text)
    add("--cgroup", type=shared.filled, metavar="PATH", help="the folder of a cgroup v2")
    add("--pid", action="append", type=shared.typed(lambda text: values.number(text, 1, 2**22, "a PID")), metavar="PID",
        help="a running program")  # fmt: skip
    shared.add_ports(parser, "with --pid, a port of that program; with --cgroup, the ports that the rules are for")
    shared.add_new_name(parser, "the unit's or the program's")
    shared.add_force(parser, "opens a closed port, or ")
    shared.add_rules(parser)


def _cgroup(options: argparse.Namespace) -> None:
    origin, path = shared.origin(options), os.path.realpath(options.cgroup)
    job, site = Job(shared.read(origin), origin), Cgroup(path, Name.of(options.name, "", path))
    attaching.require_covered(job, path)
    (name,) = set_rules(job, [site], shared.caution(options))
    print(printable(f"{name}: attached to {path}; `alfwrapper detach {name}` takes it off"))


def _process(options: argparse.Namespace) -> None:
    try:
        pid, ports = options.pid[0], sorted({values.port(value) for key, value in options.flags if key == PORTS})
    except ValueError as error:
        raise Error(f"{PORTS}: {error}") from None
    options.flags = [flag for flag in options.flags if flag[0] != PORTS]
    origin = shared.origin(options)
    policy = shared.read(origin)
    listeners = [sock for port in ports for sock in processes.listeners(pid, port)]
    with open(f"/proc/{pid}/comm", errors="replace") as file:
        name = Name.of(options.name, "", file.read().strip().replace("/", "_"))
    earlier = {
        entry.cookie
        for where in map(sockets.endpoint, listeners)
        for entry in (diag.connections(where.family, where.packed, where.port) if where.tcp else ())
        if entry.inode
    }
    was_filtered = any(map(sockets.is_filtered, listeners))
    set_rules(Job(policy, origin), [site := OpenSockets(listeners, name)], shared.caution(options))
    print(f"filtered {len(listeners)} socket{'s' if len(listeners) > 1 else ''}, until the program closes them")
    if site.loaded and was_filtered:
        warn(
            f"the new sockets have a filter of their own, {site.loaded.label.name}; give it each `allow` and `deny` too"
        )
    cookies = set(map(sockets.cookie, listeners))
    for other in {entry.endpoint for entry in diag.listeners() if entry.port in ports and entry.cookie not in cookies}:
        warn(f"another program listens on {other}, and this filter is not on it")
    if earlier:
        say(f"{len(earlier)} earlier connections stay open; `alfwrapper deny --kill` ends a source's")


def _caution_for_unit(options: argparse.Namespace) -> Caution:
    """An admin who runs a hook's command by hand gets the checks of any other command."""
    is_inside = f"/{names.full(options.unit)}/" in f"{cgroups.name_of(os.getpid())}/" and not lockout.session()
    is_hook = own_unit.name() or own_unit.socket_name() or is_inside
    return Caution.STARTING if is_hook and not options.force else shared.caution(options)


def _machine(options: argparse.Namespace, given: set[str]) -> None:
    from ..control.hooks import boot

    if given != {"machine"} or not boot.is_wanted():
        raise Error("--machine only loads the rules that the machine has; give them with `protect --machine`")
    is_hook = own_unit.name() == machine_unit.NAME
    boot.close_machine(Caution.STARTING if is_hook else Caution.FORCED if options.force else Caution.RELOADED)
    print("machine: attached")


def _container(options: argparse.Namespace, given: set[str]) -> None:
    from ..control.containers import hooks

    if given not in ({"container", "before_start"}, {"container", "after_start"}) or not own_unit.name():
        raise Error("--container is for alfwrapper's own units; give a container rules with `protect --container`")
    (hooks.before_start if options.before_start else hooks.after_start)(options.container)


def _around_start(options: argparse.Namespace, given: set[str]) -> None:
    from ..control.hooks import before_start, future_cgroup

    if given not in ({"unit", "before_start"}, {"unit", "after_start"}):
        raise Error(f"--{'before' if options.before_start else 'after'}-start takes --unit SERVICE, and nothing else")
    (before_start.prepare if options.before_start else future_cgroup.discard_if_unused)(names.full(options.unit))


def execute(options: argparse.Namespace) -> None:
    given = {name for name in _CHOICES if getattr(options, name)}
    if options.container:
        _container(options, given)
        return
    if options.machine:
        _machine(options, given)
        return
    if options.unit and not options.verify and own_unit.socket_name() != names.full(options.unit):
        options.unit = search.unit_meant(options.unit)
    if options.before_start or options.after_start:
        _around_start(options, given)
    elif given - {"name"} == {"unit", "verify"}:
        attaching.verify(names.full(options.unit))
    elif given - {"name"} == {"unit"}:
        attaching.attach_unit(names.full(options.unit), options.name, _caution_for_unit(options))
    elif given - {"name", "flags"} == {"cgroup"}:
        _cgroup(options)
    elif given - {"name"} == {"pid", "flags"} and len(options.pid) == 1 and PORTS in dict(options.flags):
        _process(options)
    else:
        raise Error("write one of: --unit UNIT (without rules), --cgroup PATH RULES, or --pid PID --port PORT RULES")
