from __future__ import annotations

import argparse

from ..control.guard_and_detach import detach
from ..control.new_rules import set_rules
from ..enforce.stored import last_good
from ..enforce.targets import xdp
from ..enforce.targets.base import Job, Name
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
        (found,) = detach(lambda: [xdp.filter_on(options.link)])
        print(printable(f"{found.name}: detached from {options.link}"))
        return
    origin, unit = shared.origin(options, xdp=True), own_unit.name()
    policy = last_good.read(origin, unit, f"xdp {options.link}", falls_back=not options.force)
    link = xdp.find_link(options.link)
    site = xdp.Interface(link, Name.of(options.name, "", link.name), [options.mode] if options.mode else [*XDP_MODES])
    (name,) = set_rules(Job(policy, origin, unit), [site], shared.caution(options))
    print(printable(f"{name}: attached to {link.name} in {site.mode} mode"))
