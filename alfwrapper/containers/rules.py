"""The rules that hold for a container: its own, what always passes, and what a closed machine adds.

A container has two filters. The inner one is on its cgroup, and has the container's ports. The outer one is on the
host's sockets for its published ports, where a client of the runtime's proxy still has its real address.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator
from itertools import dropwhile

from ..addresses import values
from ..addresses.ports import SLOTS, UDP, Ports, describe
from ..errors import Error
from ..rules.model import Setting
from ..rules.table import RULES, quote
from . import labels
from .model import FORWARDED, HOST, SHARED, UNCLEAR, Container

IMPLIED = "implied"  # The place of the rules that nobody has written.
_ADDRESS_KEYS = ("Allow", "AllowFile", "Deny", "DenyFile")
_NOT_INSIDE = {
    "Interface": "a container cannot see the host's interfaces; publish the port on that interface's address",
    "TrustInterface": "a container cannot see the host's interfaces; trust that network's addresses",
    "MAC": "a container sees only the host's MAC address; allow the client's IP address",
    "Knock": "knocks on other ports do not reach a container; use a signed knock",
}
_NOT_OFF_A_BRIDGE = {"Reject": "the host can answer only for a container on one of its bridge networks; remove this"}


def _is_outgoing(setting: Setting) -> bool:
    return not setting.is_gap and RULES[setting.key].is_outgoing


def _judges(setting: Setting) -> bool:
    """Whether it is a rule for what comes in."""
    rule = None if setting.is_gap else RULES[setting.key]
    return bool(rule and (rule.is_condition or rule.only_admits or rule.key in _ADDRESS_KEYS))


def _implied(key: str, value: str, ports: str = "") -> Setting:
    return Setting(key, value, IMPLIED, "/", ports)


def from_labels(container: Container, is_machine_closed: bool) -> list[Setting]:
    """An image's labels may restrict it, but never open what the admin has closed."""
    own, of_image = labels.settings(container.labels), labels.settings(container.image_labels)
    if (own or is_machine_closed) and any(each.key == "DryRun" for each in (*own, *of_image)):
        return own
    skips_incoming, skips_outgoing = is_machine_closed or any(map(_judges, own)), any(map(_is_outgoing, own))
    return own + [each for each in of_image if not (skips_outgoing if _is_outgoing(each) else skips_incoming)]


def _require_own_ports(container: Container, given: list[Setting]) -> None:
    named = {Ports.parse(each.ports): each for each in reversed(given) if each.ports and not each.is_gap}
    inner = {each.inner for each in container.ports or ()}
    for port in container.ports or ():
        if port.slot not in inner and not any(ports.covers(port.inner) for ports in named):
            for setting in (setting for ports, setting in named.items() if ports.covers(port.slot)):
                cause = f"{describe(port.slot)} is the published port, and rules name the container's own"
                raise Error(f"{quote(setting)}: {cause}; write {port.inner % UDP} in place of {port.slot % UDP}")


def _require_knocks_heard(container: Container, given: list[Setting]) -> None:
    """A token names the published port. For TCP it goes to the host's UDP port, but a UDP port is translated."""
    named = [Ports.parse(text) for text in {each.ports for each in given} - {""}]
    for setting in (each for each in given if each.key == "KnockKeyFile" and not each.is_gap):
        own = Ports.parse(setting.ports) if setting.ports else None
        ports = [
            port
            for port in container.ports or ()
            if (own.covers(port.inner) if own else not any(each.covers(port.inner) for each in named))
        ]
        if ports and all(port.inner >= UDP and port.slot != port.inner for port in ports):
            fix = f"publish port {describe(ports[0].inner)} under its own number"
            raise Error(f"{quote(setting)}: a knock on a UDP port does not survive a change of the number; {fix}")


def require_enforceable(container: Container, given: list[Setting]) -> None:
    if container.obstacle:
        raise Error(f"its rules cannot be enforced: {container.obstacle}")
    if container.network == FORWARDED:
        raise Error("its port forwarder hides its clients' addresses; put it on a bridge network")
    if container.network == SHARED and container.runtime == "docker":
        fix = "give it a network of its own"
        raise Error(f"it shares another container's network, whose proxy would not have its rules; {fix}")
    causes = _NOT_INSIDE if container.subnets else {**_NOT_INSIDE, **_NOT_OFF_A_BRIDGE}
    for setting in given if container.network not in (HOST, UNCLEAR) else ():
        if setting.key in causes and setting.value.lower() not in ("", *values.NO):
            raise Error(f"{quote(setting)}: {causes[setting.key]}")
    _require_own_ports(container, given)
    _require_knocks_heard(container, given)


def _without_dry_runs(given: list[Setting]) -> list[Setting]:
    """A dry run opens nothing on a closed machine, so its ports are closed. That of outgoing rules stays."""
    last = {each.ports: each for each in given if each.key == "DryRun" and not each.is_gap}
    dry = [ports for ports, each in last.items() if each.value.lower() in (*values.YES, "incoming")]
    found = [each for each in given if each.ports not in dry or _is_outgoing(each)]
    if "" in dry and last[""].value.lower() != "incoming" and any(map(_is_outgoing, found)):
        found.append(last[""]._replace(value="outgoing"))
    return found + [_implied("Deny", "any", ports) for ports in dry if ports]


def _unnamed_ports(given: list[Setting]) -> str:
    edges = [1, UDP, UDP + 1, SLOTS]
    edges += [
        edge for ports in {each.ports for each in given} - {""} for span in Ports.parse(ports).spans for edge in span
    ]
    edges.sort()
    return str(Ports.of(range(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop))


def _closing(container: Container, given: list[Setting], is_machine_closed: bool) -> list[Setting]:
    """With the ports closed that no rule is for, where they must be."""
    if container.network == HOST:  # The machine's own filter sees its sockets.
        return given
    given = _without_dry_runs(given) if is_machine_closed else given
    must_close = is_machine_closed and not any(_judges(each) for each in given if not each.ports)
    if not any(each.ports for each in given):
        return [*given, _implied("Deny", "any")] if must_close else given
    # Until the published ports are known, a section may be for the wrong number, and leave the right one open.
    if (must_close or container.ports is None) and (rest := _unnamed_ports(given)):
        return [*given, _implied("Deny", "any", rest)]
    return given


def _trusting(container: Container, given: list[Setting]) -> list[Setting]:
    """The runtime shows this machine, and the clients that its proxy has let in, as a subnet's gateway."""
    near = " ".join(("localhost", *(each.prefix for each in container.subnets)))
    return given + [_implied("Trust", near, ports) for ports in dict.fromkeys(s.ports for s in given if _judges(s))]


def _reaching(container: Container, given: list[Setting]) -> Iterator[Setting]:
    """With ConnectAllow=, it still reaches itself, its neighbours and the runtime's DNS, but not the host."""
    gateways = " ".join(each.gateway for each in container.subnets if each.gateway)
    for setting in given:
        yield setting
        words = setting.value.lower().replace(",", " ").split() if _is_outgoing(setting) else []
        if gateways and "localhost" in words:
            yield _implied(setting.key, " ".join((gateways, *dropwhile(lambda w: w not in ("port", "ports"), words))))
    if container.network != HOST and any(each.key == "ConnectAllow" and not each.is_gap for each in given):
        near = ["localhost"]
        for prefix, gateway in container.subnets:
            subnet = ipaddress.ip_network(prefix)
            host = ipaddress.ip_network(gateway) if gateway and ipaddress.ip_address(gateway) in subnet else None
            near += map(str, sorted(subnet.address_exclude(host)) if host else [subnet])  # type: ignore[arg-type]
        yield _implied("ConnectAllow", " ".join(near))
        if gateways:
            yield _implied("ConnectAllow", f"{gateways} port 53")


def inner(container: Container, in_file: list[Setting] | None, is_machine_closed: bool) -> list[Setting]:
    """`in_file` are the rules from `protect --container`. Empty if the container needs no filter."""
    given = from_labels(container, is_machine_closed) if in_file is None else in_file
    if given:
        require_enforceable(container, given)
    elif container.obstacle or container.network == FORWARDED:
        return []
    return _trusting(container, list(_reaching(container, _closing(container, given, is_machine_closed))))


def outer(container: Container, inside: list[Setting]) -> list[Setting]:
    """The incoming rules among `inside`, for the published numbers of their ports."""
    sections = {text: Ports.parse(text) for text in {each.ports for each in inside} - {""}}
    published: dict[str, list[range]] = {}
    taken: dict[int, str] = {}
    for port in container.ports or ():
        text = next((text for text, ports in sections.items() if ports.covers(port.inner)), "")
        if taken.setdefault(port.slot, text) != text:
            raise Error(f"{describe(port.slot)} is published for two ports that have different rules; use two numbers")
        published.setdefault(text, []).append(range(port.slot, port.slot + 1))
    numbers = {text: str(Ports.of(ranges)) for text, ranges in published.items() if text}
    if any(_judges(each) for each in inside if not each.ports):
        numbers[""] = ""
    given = [each for each in inside if not (each.is_gap or _is_outgoing(each))]
    found = [each._replace(ports=numbers[each.ports]) for each in given if each.ports in numbers]
    shared = [each for each in given if each.key in ("Log", "Reject") and not each.ports and "" not in numbers]
    return [*found, *shared] if found else [_implied("Allow", "any")]
