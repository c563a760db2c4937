"""What `check` looks for beyond syntax."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..errors import Error
from . import listen, prefixes
from .model import DENY, Policy
from .units import LISTEN_KEYS, Unit


def surprises(policy: Policy) -> Iterator[str]:
    """Public feeds often list private space as bogons, which cuts off the office too."""
    for entry in policy.addresses:
        if policy.knocks and entry.listing != DENY and any(0 in codes for codes in entry.codes.values()):
            yield f"{entry.rule}: whoever is allowed needs no knock, and this allows everyone; narrow it"
        if entry.listing != DENY or entry.file is None:
            continue
        for word, name in (("private", "private"), ("localhost", "loopback")):
            for block in prefixes.named(word):
                low, high = block.code, block.last << 8 | 0xFF
                around = {block.widened(length).code for length in range(block.length)}
                code = next((c for c in entry.codes[block.version] if low <= c <= high or c in around), None)
                if code is not None:
                    prefix = prefixes.Prefix(block.version, code >> 8, code & 0xFF)
                    place = f"{entry.path}:{entry.file.line_of(prefix)}"
                    yield f"{place}: {prefix} denies {name} addresses; allow those that you need with a longer prefix"
                    break


def addresses(unit: Unit) -> list[listen.Listen]:
    found = []
    for line in unit.values("Socket", *LISTEN_KEYS):
        try:
            found.append(listen.from_unit(line.key.removeprefix("Listen"), unit.expand(line).replace("%%", "%")))
        except ValueError as error:
            raise Error(f"{line.place}: {line.key}={line.value}: {error}") from None
    return [address for address in found if address]


def _service_reads_rules(unit: Unit) -> bool:
    where = os.path.join(os.path.dirname(unit.paths[0]), unit.service)
    try:
        service = Unit(where if os.path.exists(where) else unit.service, unit.user)
    except Error:
        return False
    names = (unit.name, os.path.basename(unit.paths[0]), "%N.socket", "%p.socket")
    starts = [line.value.partition(" -- ")[0] for line in service.values("Service", "ExecStart")]
    return any(
        "alfwrapper" in start and "--rules" in start and any(name in start for name in names) for start in starts
    )


def require_enforced(unit: Unit) -> None:
    """systemd ignores our section, so rules that nothing reads would do nothing, in silence."""
    first = f"{unit.paths[0]}:1"
    if not addresses(unit):
        raise Error(f"{first}: no IP socket to filter; add ListenStream= or ListenDatagram= with a port")
    for line in unit.values("Socket", "SocketProtocol")[-1:]:
        raise Error(f"{line.place}: only plain TCP and UDP can be filtered; remove SocketProtocol=")
    hook = unit.hook()
    if hook is None:
        if not _service_reads_rules(unit):
            cleared = [line.place for line in unit.lines if line.key == "ExecStartPost" and not line.value]
            mend = "add ExecStartPost=+alfwrapper attach --unit %n to [Socket]" + ", after this line" * bool(cleared)
            raise Error(f"{cleared[-1] if cleared else first}: nothing attaches the rules; {mend}")
    elif "-" in hook.value[: len(hook.value) - len(hook.value.lstrip("-+!@:"))]:
        raise Error(f"{hook.place}: with -, a failed attach leaves the socket open; remove the -")
    elif not {"%n", "%N", unit.name, unit.stem} & set(hook.value.replace("=", " ").replace('"', "").split()):
        raise Error(f"{hook.place}: this attaches another unit's rules; write --unit %n")
