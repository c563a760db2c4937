"""attach(): keywords become rules, and the rules a filter on the caller's socket."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterable, Iterator
from typing import Union
from weakref import WeakValueDictionary

from ..addresses import values
from ..control.apply import Caution
from ..control.new_rules import set_rules
from ..enforce import keeper
from ..enforce.stored import last_good
from ..enforce.targets.adoption import OpenSockets
from ..enforce.targets.base import Job, Name
from ..enforce.targets.socket_filter import Sockets
from ..errors import Error
from ..kernel import sockets
from ..rules.model import Place
from ..rules.table import RULES
from ..systemd import own_unit
from ..systemd.origin import RULES_FILE, Origin, working_folder
from .calls import Addresses, quietly, texts
from .firewall import Firewall
from .late_keeper import LateKeeper, plain_copy

Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]
Texts = Union[str, Iterable[str]]
Ports = Union[str, Iterable[Union[int, str]]]
Time = Union[str, float]

_TCP_CLOSE = 7
_named: WeakValueDictionary[str, socket.socket] = WeakValueDictionary()
_KEYS = {rule.flag[2:].replace("-", "_"): rule.key for rule in RULES.values()}
# Leaving out any other rule because its list is empty would let in more than the caller asked for.
_MAY_BE_EMPTY = ("Deny", "DenyFile", "Trust", "TrustInterface", "Set")


def _flags(keywords: dict[str, object]) -> Iterator[tuple[str, str]]:
    for keyword, given in keywords.items():
        if given is None:
            continue
        if keyword == "rules":
            yield from ((RULES_FILE, path) for path in texts(keyword, given))
            continue
        rule = RULES[_KEYS[keyword]]
        if not rule.places & Place.SOCKET:
            fix = "use `alfwrapper xdp`" if rule.places == Place.XDP else "start the program with `alfwrapper run`"
            raise Error(f"{keyword}: a socket's filter cannot enforce this rule; {fix}")
        if not rule.value:
            if not isinstance(given, bool):
                raise Error(f"{keyword}: give True or False")
            if given:
                yield rule.key, "yes"
        elif not (words := texts(keyword, given)):
            if rule.key not in _MAY_BE_EMPTY:
                raise Error(f"{keyword}: the list is empty; give at least one value, or leave the keyword out")
        elif rule.is_path or rule.key == "Set":
            yield from ((rule.key, word) for word in words)
        else:
            yield rule.key, ",".join(words)


def _name(name: str | None) -> Name:
    try:
        chosen = None if name is None else values.name(name)
    except ValueError as error:
        raise Error(f"name: {error}") from None
    return Name.of(chosen, own_unit.name(), (sys.argv[0] if sys.argv else "").removesuffix(".py") or "python")


def _job(keywords: dict[str, object]) -> Job:
    if not (flags := list(_flags(keywords))):
        raise Error('no rules; give some, like allow="localhost"')
    origin = Origin(flags, working_folder())
    policy = last_good.read(origin, "")
    policy.refuse(lambda rule: not rule.places & Place.SOCKET, "a socket's filter cannot enforce this; remove it")
    return Job(policy, origin, own_unit.name())


def _require_filterable(sock: socket.socket) -> None:
    if not sockets.is_plain(sock):
        raise Error("only plain TCP and UDP sockets can be filtered; this one is of another family or protocol")
    if sockets.is_locked(sock):
        raise Error("this socket already has a filter, which cannot be replaced; give all rules in one call")
    if not sockets.in_this_namespace(sock):
        raise Error("this socket is in another network namespace; call attach() from there")
    if sockets.is_connection(sock) and sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_CLOSE:
        raise Error("this socket is a TCP connection, which is past its handshake; give the listening socket")


def _require_own_section(job: Job, where: sockets.Endpoint) -> None:
    """One rules file may serve several sockets, so other ports are in order if this socket has a section too."""
    if not job.policy.sections or (job.policy.section(where.slot).ports if where.port else job.policy.drops_strangers):
        return
    if not where.port:
        raise Error("rules: there are sections for ports, and this socket has no port yet; call bind() first")
    named = " ".join(str(each.ports) for each in job.policy.sections)
    raise Error(f"rules: the sections are for port {named}, but the socket is {where}; correct the port")


def _claim(name: str, sock: socket.socket) -> None:
    """Other commands see a name as taken only once its socket listens, so this process remembers its own."""
    holder = _named.get(name)
    if holder is not None and holder is not sock and holder.fileno() >= 0 and sockets.is_locked(holder):
        raise Error(f"name: another socket's filter is named {name}; pick another")
    _named[name] = sock


def attach(
    sock: socket.socket,
    *,
    name: str | None = None,
    rules: Paths | None = None,
    allow: Addresses | None = None,
    deny: Addresses | None = None,
    allow_file: Paths | None = None,
    deny_file: Paths | None = None,
    trust: Addresses | None = None,
    trust_interface: Texts | None = None,
    interface: Texts | None = None,
    mac: Texts | None = None,
    knock: Ports | None = None,
    knock_source_ports: Ports | None = None,
    knock_key: Paths | None = None,
    knock_open: Time | None = None,
    knock_timeout: Time | None = None,
    knock_skew: Time | None = None,
    knock_wide: bool = False,
    rate: str | None = None,
    flow_rate: str | None = None,
    connect_allow: Texts | None = None,
    connect_deny: Texts | None = None,
    filter: Path | None = None,
    set: Texts | None = None,
    deny_port: Ports | None = None,
    log: bool = False,
    reject: bool = False,
    dry_run: bool = False,
) -> Firewall:
    """Put rules on a TCP or UDP socket, before or after bind() and listen(). They stay until it is closed.

    Each keyword is the flag of the same name. Raises alfwrapper.Error if a rule is wrong or cannot be enforced.
    """
    keywords = {key: value for key, value in locals().items() if key not in ("sock", "name")}
    if sock.fileno() < 0:
        raise Error("the socket is closed; give an open one")
    with quietly(), plain_copy(sock.fileno(), sock.type) as copy:
        _require_filterable(copy)
        called, job = _name(name), _job(keywords)
        _require_own_section(job, sockets.endpoint(copy))
        if name is not None:
            _claim(name, sock)
        is_listening = not sockets.is_connection(copy) if sockets.is_tcp(copy) else copy.getsockname()[1] != 0
        site = OpenSockets([copy], called) if is_listening else Sockets([copy], called)
        set_rules(job, [site], Caution.STARTING, remember=False)
        is_late = site.loaded and keeper.is_missing(site.loaded)
        return Firewall(site.loaded, LateKeeper(site.loaded, sock.fileno()) if site.loaded and is_late else None)
