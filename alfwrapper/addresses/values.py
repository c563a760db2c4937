"""Parsers for the values of rules. Each raises ValueError with the cause and the fix."""

from __future__ import annotations

import re
from typing import NamedTuple

SECOND = 10**9
MAX_KNOCKS = 16
MAX_STRAYS = 5
MAX_SET = 4096
YES, NO = ("1", "yes", "y", "true", "t", "on"), ("0", "no", "n", "false", "f", "off")

_TIME_UNITS = {
    "us usec": 10**3,
    "ms msec": 10**6,
    "s sec second seconds": SECOND,
    "m min minute minutes": 60 * SECOND,
    "h hr hour hours": 3600 * SECOND,
    "d day days": 86400 * SECOND,
    "w week weeks": 7 * 86400 * SECOND,
    "M month months": 2629800 * SECOND,
    "y year years": 31557600 * SECOND,
}


class Knock(NamedTuple):
    port: int
    tcp: bool = True


class Rate(NamedTuple):
    burst: int
    period: int  # Nanoseconds.


def words(text: str) -> list[str]:
    found = [word.strip("\"'") for word in text.replace(",", " ").split()]
    if not found:
        raise ValueError("the value is empty")
    if any(word.startswith(("#", ";")) for word in found):
        raise ValueError("a comment can stand only in a file, after a blank")
    return found


def number(text: str, low: int, high: int, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
        raise ValueError(f"{what} is a number from {low} to {high}")
    return int(text)


def port(text: str) -> int:
    return number(text, 1, 65535, "a port")


def boolean(text: str) -> bool:
    if text.lower() not in (*YES, *NO):
        raise ValueError("write yes or no")
    return text.lower() in YES


def duration(text: str) -> int:
    """Nanoseconds, from a time as systemd writes it."""
    units = {name: size for names, size in _TIME_UNITS.items() for name in names.split()}
    total, at = 0, 0
    part = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)(?![0-9.])\s*([A-Za-z]*)\s*")
    while at < len(text):
        found = part.match(text, at)
        unit = found and (units.get(found[2] or "s") or units.get(found[2].lower()))  # M is a month, and m a minute.
        if not found or not unit:
            raise ValueError("not a time; write it like 30s, 10min or 2h")
        total += round(float(found[1]) * unit)
        at = found.end()
    if not 10**6 <= total <= 100 * units["y"]:
        raise ValueError("a time is between 1ms and 100y")
    return total


def rate(text: str) -> Rate:
    count, slash, period = (part.strip() for part in text.partition("/"))
    if not slash or not period:
        raise ValueError("write a rate like 10/s, 5/min or 100/10s")
    result = Rate(number(count, 1, 10**7, "the count"), duration(period if period[0].isdigit() else "1" + period))
    if result.period // result.burst < 100:
        raise ValueError("a rate is at most 10000000/s")
    return result


def interface(text: str) -> str:
    if "=" in text:
        raise ValueError(f"{text.partition('=')[0]}= is no interface name; give each rule a line of its own")
    if set(text) & set("*?![]{}^$|") or text.startswith("~") or text.endswith("+"):
        raise ValueError("patterns and negation are not supported; list each interface name, as `ip link` shows it")
    # A name has up to 15 bytes, and an alternative name up to 127.
    if not 0 < len(text.encode(errors="replace")) < 128 or not text.isprintable() or set(text) & set("/:\\"):
        raise ValueError("not an interface name; see `ip link`")
    return text


def mac(text: str) -> bytes:
    if not re.fullmatch(r"[0-9A-Fa-f]{2}([:-][0-9A-Fa-f]{2}){5}", text):
        raise ValueError("not a MAC address; write it like 02:00:5e:10:00:01")
    return bytes.fromhex(text.replace(":", "").replace("-", ""))


def _with_protocol(text: str) -> tuple[str, str]:
    ports, colon, protocol = text.replace("/", ":").partition(":")
    if colon and protocol.lower() not in ("tcp", "udp"):
        raise ValueError("a port may be followed by :tcp or :udp")
    return ports, protocol.lower()


def port_range(text: str) -> list[range]:
    """PORT[-PORT][:tcp|:udp] as slots: a TCP port is its number, a UDP port its number plus 65536."""
    ports, protocol = _with_protocol(text)
    low, dash, high = ports.partition("-")
    first, last = port(low), port(high if dash else low)
    if first > last:
        raise ValueError("the range runs backwards; put the lower port first")
    bases = {"tcp": [0], "udp": [65536], "": [0, 65536]}[protocol]
    return [range(base + first, base + last + 1) for base in bases]


def knocks(text: str) -> list[Knock]:
    return [Knock(port(ports), protocol != "udp") for ports, protocol in map(_with_protocol, words(text))]


def _distinct(sequence: list[Knock]) -> list[Knock]:
    if len(sequence) > MAX_KNOCKS:
        raise ValueError(f"a sequence has at most {MAX_KNOCKS} ports")
    if len(set(sequence)) < len(sequence):
        raise ValueError("a repeated knock counts once, so each port may stand only once")
    return sequence


def source_ports(text: str) -> list[Knock]:
    return _distinct([Knock(port(word)) for word in words(text)])


def sequence(text: str) -> list[Knock]:
    found = _distinct(knocks(text))
    gaps = [after.port - before.port for before, after in zip(found, found[1:])]
    if any(all(0 <= way * gap <= MAX_STRAYS + 1 for gap in gaps) for way in (1, -1)):
        raise ValueError("a port scan would open this; use two or more ports that lie far apart, like 7000,9000,8000")
    return found


def name(text: str) -> str:
    if not 0 < len(text) <= 64 or text[0] == "-" or not all(c.isascii() and (c.isalnum() or c in "_.@-") for c in text):
        raise ValueError("a name has up to 64 letters, digits and _.@- and does not start with -")
    return text


def as_name(text: str) -> str:
    """The nearest valid name."""
    return "".join(c if c.isascii() and (c.isalnum() or c in "_.@-") else "_" for c in text).lstrip("-")[:56] or "_"
