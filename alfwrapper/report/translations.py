"""The ports that the machine's firewall hands to another address, past every socket that listens on them here."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import Error
from ..kernel import netlink, other_protocols
from ..systemd import tools

_GET_RULES = 10 << 8 | 7
_ARRIVING = ""  # In place of a chain's name: where packets from other machines start.
_ACTION = re.compile(r'(?<![^ "])(dnat|tproxy|netmap)(?![^ "])', re.IGNORECASE)
_TARGET = re.compile(
    r" (?:to|--to-destination) (?:([\d.]+)|\[([\da-f:]+)\]|([\da-f]*:[\da-f]*:[\da-f:]+))?(?::(\d+))?(?![^ ])"
)


class Translation(NamedTuple):
    """One rule, as far as its text says. A part is empty, or `*`, if the rule has no single value for it."""

    protocol: str
    host: str
    port: str
    to_host: str
    to_port: str
    rule: str


def _listing(package: str, *command: str) -> str:
    try:
        done = tools.run(*command)
    except FileNotFoundError:
        raise Error(f"there is no {command[0]} to read the firewall's rules; run `apt install {package}`") from None
    if done.returncode:
        raise Error(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
    return done.stdout


def _without_text(line: str) -> str:
    """A comment may say anything, and a test of a connection's status names dnat too."""
    text = r'(?:comment|prefix) "(?:\\.|[^"])*"|(?:--comment|--ctstate|ct status(?: !=?)?) (?:\{.*?\}|[^" ]+)'
    return re.sub(text, "", line).strip()


def _arriving(chains: dict[str, list[str]]) -> Iterator[str]:
    """The rules of one table that a packet from another machine can reach."""
    reached = [_ARRIVING]
    for name in reached:
        for rule in chains.get(name, ()):
            reached += sorted(set(re.findall(r"(?:jump|goto|-j|-g) ([^\s,]+)", rule)) & chains.keys() - set(reached))
            yield rule


def _nftables() -> Iterator[str]:
    """With the rules of iptables-nft. The kernel is asked first, so that a machine without such rules needs no tool."""
    try:
        rules = netlink.request(netlink.NETFILTER, _GET_RULES, bytes(4), dump=True)
    except PermissionError:
        raise Error("reading the firewall's rules needs CAP_NET_ADMIN; run this as root with it") from None
    except OSError:  # This kernel has no nftables.
        return
    if not any(re.search(rb"(?i)(nat|tproxy|netmap)\0", rule) for rule in rules):
        return
    for table in _listing("nftables", "nft", "--stateless", "list", "ruleset").split("\n}"):
        chains: dict[str, list[str]] = {}
        for kind, name, body in re.findall(r"(?ms)^\t(chain|map) (\S+) \{.*?$(.*?)^\t\}", table):
            lines = list(map(_without_text, body.splitlines()))
            if kind == "map":  # Any rule may look up a jump in it.
                name, lines = _ARRIVING, re.findall(r"(?:jump|goto) [^\s,]+", body)
            chains.setdefault(_ARRIVING if " hook prerouting " in body else name, []).extend(lines)
        yield from _arriving(chains)


def _legacy_iptables() -> Iterator[str]:
    for family in ("ip", "ip6"):
        path = f"/proc/thread-self/net/{family}_tables_names"
        if os.path.exists(path):
            with open(path) as file:
                in_use = {"nat", "mangle"}.intersection(file.read().split())
            for table in sorted(in_use):
                chains: dict[str, list[str]] = {}
                listing = _listing("iptables", f"{family}tables-legacy-save", "-t", table)
                for name, rule in re.findall(r"(?m)^-A (\S+) (.*)", listing):
                    chains.setdefault(_ARRIVING if name == "PREROUTING" else name, []).append(_without_text(rule))
                yield from _arriving(chains)


def _parse(rule: str, action: re.Match[str]) -> Translation | None:
    def wanted(pattern: str) -> str:
        found = re.search(rf"(?<!! )(?<![^ ]){pattern} ", rule[: action.start()])
        return found[1] if found else "*"

    protocol = wanted(r"(?:-p |meta l4proto |(?=\w+ dport ))(tcp|udp|sctp)")
    host = wanted(r"(?:-d|ip6? daddr) ([\da-f.:]+)(?:/32|/128)?")
    port = re.sub(r"[{ }]", "", wanted(r"(?:--dports?|dport) ([\d,:-]+|\{[\d, -]+\})")).replace(":", "-")
    target = _TARGET.search(rule, action.end())
    if not target:
        return Translation(protocol, host, port, "", "", rule)
    to_host = target[1] or target[2] or target[3] or ("127.0.0.1" if action[1] == "tproxy" else "")
    # Only the port changes, so the packet reaches a listener that is judged by itself.
    return Translation(protocol, host, port, to_host, target[4] or port, rule) if to_host else None


def every() -> Iterator[Translation]:
    """Raises Error at the end, if some could not be read."""
    causes = []
    for source in (_nftables, _legacy_iptables):
        try:
            for rule in source():
                if (action := _ACTION.search(rule)) and (translation := _parse(rule, action)):
                    yield translation
        except Error as error:
            causes.append(str(error))
    if any(row[0] != "->" for row in other_protocols.table("ip_vs")[2:]):
        causes.append("IPVS has virtual services; see `ipvsadm --list`")
    if causes:
        raise Error("; also ".join(causes))
