"""The block list on an interface. The interface holds the program, so no process stays."""

from __future__ import annotations

import errno
from typing import Any

from ...bpf import backends
from ...bpf.image import TableImage
from ...bpf.kernel_filter import KernelFilter
from ...bpf.loader import Backend
from ...errors import Error
from ...kernel import links, privileges
from .base import Connection, Job, Name, RunningFilter, Site, Survey, Target


def find_link(name: str) -> links.Link:
    if not all(map(privileges.has, (privileges.NET_ADMIN, privileges.SYS_ADMIN))):
        raise Error("XDP needs root; run this with sudo")
    for link in links.every():
        if name in link.names:
            return link
    raise Error(f"{name}: no such interface; see `ip link`")


def _taken(link: links.Link) -> Error:
    return Error(f"{link.name} has another owner's XDP program, which stays; have that owner remove it")


class XdpTarget(Target):
    type = "xdp"
    judges_every_packet = True

    def __init__(self, link: links.Link, mode: str = "") -> None:
        self.link, self._mode = link, mode

    @classmethod
    def find(cls, loaded: KernelFilter, survey: Survey) -> list[XdpTarget]:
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


def filter_on(name: str) -> RunningFilter:
    link, backend, survey = find_link(name), backends.require_for_finding(), Survey()
    for loaded in backend.every():
        if targets := [each for each in XdpTarget.find(loaded, survey) if each.link.ifindex == link.ifindex]:
            return RunningFilter(backend, loaded, targets)
    raise _taken(link) if link.xdp else Error(f"{link.name} has no XDP filter; see `alfwrapper status`")


class Interface(Site):
    def __init__(self, link: links.Link, name: Name, modes: list[str]) -> None:
        """The modes are tried in order, and `mode` is then the one that worked."""
        super().__init__(name)
        self._link, self._modes, self.mode = link, modes, ""
        self.variants, self.number = ["xdp"], link.ifindex

    def prepare(self, job: Job, image: TableImage) -> Backend:
        if self._link.type != links.ETHERNET:
            cause = "does not carry Ethernet frames, so its packets cannot be read"
            raise Error(f"{self._link.name} {cause}; filter the sockets")
        return backends.for_loading(job.policy, backends.privilege(), self.variants)

    def find(self, job: Job) -> list[RunningFilter]:
        if find_link(name := self._link.name).xdp:
            raise Error(f"{name} already has the filter {filter_on(name).name}; `reload` it, or `xdp detach` first")
        return []

    def affects(self, connection: Connection) -> bool:
        return XdpTarget(self._link).affects(connection)

    def attach(self, job: Job) -> None:
        assert self.loaded
        for mode in self._modes:
            try:
                links.attach_xdp(self._link.ifindex, self.loaded.programs["xdp"].fd, mode)
                self.mode = mode
                return
            except OSError as error:
                if error.errno in (errno.EBUSY, errno.EEXIST):
                    raise _taken(self._link) from None
                cause = str(error.strerror)
        fix = "see `dmesg`, or try --mode generic"
        raise Error(f"{self._link.name} refuses XDP in {' and '.join(self._modes)} mode: {cause}; {fix}")

    def take_back(self) -> None:
        assert self.loaded
        XdpTarget(self._link, self.mode).detach(self.loaded)
