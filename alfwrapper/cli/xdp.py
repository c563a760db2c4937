from __future__ import annotations

import argparse
from functools import partial

from ..addresses import values
from ..control import lockout
from ..enforce import judge
from ..enforce.stored import last_good
from ..enforce.targets import xdp
from ..enforce.targets.base import Job
from ..errors import Error, printable
from ..kernel.links import XDP_MODES
from ..rules.model import Place
from ..systemd import own_unit
from . import arguments as shared


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s attach INTERFACE [--name NAME] [--mode MODE] [--force] RULES\n       %(prog)s detach INTERFACE"
    )
    add = parser.add_argument
    add("action", choices=("attach", "detach"), metavar="attach|detach", help="what to do")
    add("link", metavar="INTERFACE", help="an Ethernet interface")
    shared.add_new_name(parser, "the interface's")
    add("--mode", choices=XDP_MODES, metavar="MODE", help="native or generic (native where the driver has it)")
    shared.add_force(parser)
    parser.epilog = "Here an address that no rule lists passes, so --allow only makes an exception to the deny rules."
    shared.add_rules(parser, Place.XDP)


def execute(options: argparse.Namespace) -> None:
    if options.action == "detach":
        if options.flags or options.name or options.mode:
            raise Error("`xdp detach` takes only the interface; leave out the rest")
        found = xdp.filter_on(xdp.find_link(options.link))
        found.target.detach(found.loaded)
        print(printable(f"{found.name}: detached from {options.link}"))
        return
    origin = shared.origin(options, xdp=True)
    unit = own_unit.name()
    policy, link = last_good.read(origin, unit), xdp.find_link(options.link)
    if not options.force and (session := lockout.session()):
        lockout.check_change(session, [xdp.XdpTarget(link)], partial(judge.under, policy, {}))
    job = Job(policy, origin, options.name or values.as_name(link.name), bool(options.name), unit)
    name, mode = xdp.XdpTarget.attach(job, xdp.Interface(link, [options.mode] if options.mode else list(XDP_MODES)))
    last_good.remember(policy, unit)
    print(printable(f"{name}: attached to {link.name} in {mode} mode"))
