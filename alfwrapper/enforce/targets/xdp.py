"""The block list on an interface. The interface holds the program, so no process stays."""

from __future__ import annotations

import errno
from typing import Any, NamedTuple

from ...bpf import backends
from ...bpf.kernel_filter import KernelFilter
from ...errors import Error
from ...kernel import links, privileges
from ...rules.model import Place
from .. import metadata, running
from . import creation
from .base import Connection, Job, Survey, Target


class Interface(NamedTuple):
    link: links.Link
    modes: list[str]  # They are tried in order.


def find_link(name: str) -> links.Link:
    if not all(map(privileges.has, (privileges.NET_ADMIN, privileges.SYS_ADMIN))):
        raise Error("XDP needs root; run this with sudo")
    for link in links.every():
        if name in link.names:
            return link
    raise Error(f"{name}: no such interface; see `ip link`")


def _taken(link: links.Link) -> Error:
    return Error(f"{link.name} has another owner's XDP program, which stays; have that owner remove it")


def filter_on(link: links.Link) -> running.RunningFilter:
    for each in running.every():
        if isinstance(each.target, XdpTarget) and each.target.link.ifindex == link.ifindex:
            return each
    raise _taken(link) if link.xdp else Error(f"{link.name} has no XDP filter; see `alfwrapper status`")


class XdpTarget(Target):
    type = "xdp"
    place = Place.XDP
    judges_every_packet = True

    def __init__(self, link: links.Link, mode: str = "") -> None:
        self.link, self._mode = link, mode

    @classmethod
    def attach(cls, job: Job, where: Interface) -> tuple[str, str]:
        """Returns the filter's name and the mode."""
        link, modes = where
        if link.type != links.ETHERNET:
            cause = "does not carry Ethernet frames, so its packets cannot be read"
            raise Error(f"{link.name} {cause}; filter the sockets")
        if link.xdp:
            ours = filter_on(link)
            raise Error(f"{link.name} already has the filter {ours.name}; `reload` it, or `xdp detach` first")
        image = metadata.image(job.policy, job.origin, job.unit)
        backend = backends.for_loading(job.policy, backends.privilege(), ["xdp"])
        with creation.new_filter(backend, job, image, ["xdp"], link.ifindex) as loaded:
            for mode in modes:
                try:
                    links.attach_xdp(link.ifindex, loaded.programs["xdp"].fd, mode)
                    return loaded.label.name, mode
                except OSError as error:
                    if error.errno in (errno.EBUSY, errno.EEXIST):
                        raise _taken(link) from None
                    cause = str(error.strerror)
            fix = "see `dmesg`, or try --mode generic"
            raise Error(f"{link.name} refuses XDP in {' and '.join(modes)} mode: {cause}; {fix}")

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[Target]:
        if "xdp" not in loaded.programs:
            return []
        number = loaded.programs["xdp"].id
        return [cls(link, link.xdp[number]) for link in survey.interfaces if number in link.xdp]

    def describe(self) -> dict[str, Any]:
        return {"interface": self.link.name, "mode": self._mode}

    def affects(self, connection: Connection) -> bool:
        return links.towards(connection.client.packed) in (None, *links.above(self.link))

    def detach(self, loaded: KernelFilter) -> None:
        links.detach_xdp(self.link.ifindex, loaded.programs["xdp"].fd, self._mode)
