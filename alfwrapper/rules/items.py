"""Rules taken apart, so that two sets of them can be compared however they are spelled and spread over lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..addresses import prefixes, values
from ..addresses.ports import Ports
from .model import Setting
from .table import PORT_WORD, RULES, path_of

_LISTS = ("PREFIXES", "NAMES", "ADDRESSES")
_REPEATED = ("AllowFile", "DenyFile", "KnockKeyFile", "Set", "DenyPort")


class Item(NamedTuple):
    """One address, name, file or value of a rule."""

    ports: str
    key: str
    value: str

    def __str__(self) -> str:
        line = f"{self.key}={'(hidden)' if RULES[self.key].secret else self.value}"
        return f"[{self.ports}] {line}" if self.ports else line


def is_list(key: str) -> bool:
    """Whether one line can hold any number of its items."""
    return RULES[key].value in _LISTS


def adds_up(key: str) -> bool:
    """Of any other key, only one line counts."""
    return is_list(key) or RULES[key].is_outgoing or key in _REPEATED


def _addresses(text: str) -> list[str]:
    """Sets and words such as `private` stay as they are."""
    names = [word for word in values.words(text) if word.startswith("@") or word.lower() in prefixes.NAMED]
    rest = re.sub(rf"""(?i)(?<![^\s,])["']?(@[^\s,]*|{"|".join(prefixes.NAMED)})["']?(?![^\s,])""", ",", text)
    found = prefixes.parse_prefixes(rest, lambda _: None, lambda _: None) if rest.strip(", \t\n") else []
    return [*(name if name.startswith("@") else name.lower() for name in names), *map(str, found)]


def _destinations(text: str) -> list[str]:
    addresses, *ports = re.split(PORT_WORD, text, maxsplit=1)
    endings = [f" port {word}" for word in str(Ports.parse(ports[0])).split()] if ports else [""]
    return [address + ending for address in _addresses(addresses) for ending in endings]


def values_of(setting: Setting) -> list[str]:
    """Each in its one spelling. It reads no file or set. Raises ValueError."""
    rule, text = RULES[setting.key], setting.value
    if not text.strip():
        raise ValueError(f"the value is empty; give {rule.value}")
    if rule.is_path:
        return [os.path.abspath(path_of(setting))]
    if rule.is_outgoing:
        return _destinations(text)
    if rule.value == "PREFIXES":
        return _addresses(text)
    if setting.key == "MAC":
        return [values.mac(word).hex(":") for word in values.words(text)]
    if is_list(setting.key):
        return values.words(text)
    if not rule.value:
        return ["yes" if text.lower() in values.YES else "no" if text.lower() in values.NO else text.lower()]
    return [" ".join(text.split())]


def of_one(setting: Setting) -> list[Item]:
    """A value that cannot be read counts as one item."""
    try:
        found = values_of(setting) if setting.value else []
    except ValueError:
        found = [setting.value]
    return [Item(setting.ports, setting.key, value) for value in found]


def of(settings: Iterable[Setting]) -> dict[Item, Setting]:
    """The items that count, each with the setting that it is from."""
    found: dict[tuple[str, ...], tuple[Item, Setting]] = {}
    for setting in settings:
        for item in of_one(setting):
            found[item if adds_up(item.key) else item[:2]] = item, setting
    return {item: setting for item, setting in found.values() if RULES[item.key].value or item.value != "no"}


def missing_from(others: Iterable[Item], wanted: Iterable[Item]) -> list[Item]:
    present = set(others)
    return [item for item in wanted if item not in present]
