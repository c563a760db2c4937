"""The block list on an interface. The interface holds the program, so no process stays."""

from __future__ import annotations

import errno
import os

from ..bpf.loader import Loader
from ..errors import Error
from ..kernel import links, privileges
from ..state import metadata
from . import running
from .socket_filter import Job, free_name


def find_link(name: str) -> links.Link:
    if not all(map(privileges.has, (privileges.NET_ADMIN, privileges.SYS_ADMIN))):
        raise Error("XDP needs root; run this with sudo")
    for link in links.every():
        if link.name == name:
            return link
    raise Error(f"{name}: no such interface; see `ip link`")


def _ours(link: links.Link) -> running.RunningFilter | None:
    return next((each for each in running.every() if each.link and each.link.ifindex == link.ifindex), None)


def _taken(link: links.Link) -> Error:
    return Error(f"{link.name} has another owner's XDP program, which stays; have that owner remove it")


def attach(job: Job, link: links.Link, modes: list[str]) -> tuple[str, str]:
    """Tries the modes in order. Gives the filter's name and the mode."""
    if link.type != links.ETHERNET:
        raise Error(f"{link.name} does not carry Ethernet frames, so its packets cannot be read; filter the sockets")
    if link.xdp:
        if ours := _ours(link):
            raise Error(f"{link.name} already has the filter {ours.name}; `reload` it, or `xdp detach` first")
        raise _taken(link)
    image = metadata.image(job.policy, job.origin, job.unit)
    loaded = Loader(os.geteuid()).create(free_name(job, link.ifindex), [], [], image.pages)
    image.write(loaded["table"])
    for mode in modes:
        try:
            links.attach_xdp(link.ifindex, loaded.programs["xdp"].fd, mode)
            return loaded.label.name, mode
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.EEXIST):
                raise _taken(link) from None
            cause = error.strerror
    raise Error(f"{link.name} refuses XDP in {' and '.join(modes)} mode: {cause}; see `dmesg`, or try --mode generic")


def detach(link: links.Link) -> str:
    ours = _ours(link)
    if ours is None:
        raise _taken(link) if link.xdp else Error(f"{link.name} has no XDP filter; see `alfwrapper status`")
    program = ours.loaded.programs["xdp"]
    links.detach_xdp(link.ifindex, program.fd, link.xdp[program.id])
    return ours.name
