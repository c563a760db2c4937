"""Rules as a container's labels: `alfwrapper.FLAG`, or `alfwrapper.PORTS.FLAG`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ..addresses.ports import Ports
from ..errors import Error
from ..rules.model import Place, Setting
from ..rules.table import RULES

_PREFIX = "alfwrapper."
# Loose, so that a misspelt label is refused, and does not leave its container open.
_MENTION = re.compile(r"""(?i)[\s"']*(a[lf]{1,3}[-_. ]?[wr]{1,3}a?p+e?r*|alpha?wrap+er)""")
_BY_FLAG = {rule.flag.removeprefix("--"): rule for rule in RULES.values()}
_MAX_VALUE = 1 << 20


def ours(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: str(value) for key, value in sorted(labels.items()) if _MENTION.match(key)}


def _unknown(label: str, ports: str, flag: str) -> Error:
    from difflib import get_close_matches

    known = [name for name, rule in _BY_FLAG.items() if rule.places & Place.CGROUP and not rule.is_path]
    if flag[:1].isdigit():
        ports, flag = flag, ports
    likely = ".".join(filter(None, (ports, *(get_close_matches(flag.lower(), known, 1) or ["allow"]))))
    return Error(f"label {label[:200]}: there is no such rule; write it like {_PREFIX}{likely[:200]}")


def _settings_of(label: str, value: str) -> Iterator[Setting]:
    mention = _MENTION.match(label)
    ports, _, flag = label[mention.end() if mention else 0 :].lstrip("._-/:").rpartition(".")
    if not label.startswith(_PREFIX) or flag not in _BY_FLAG:
        raise _unknown(label, ports, flag)
    rule, place = _BY_FLAG[flag], f"label {label[:200]}"
    if rule.is_path or not rule.places & Place.CGROUP:
        why = "a label cannot name a file" if rule.is_path else "a container cannot have this rule"
        raise Error(f"{place}: {why}; use a set, or give the rules with `alfwrapper protect --container`")
    try:
        ports = ports and str(Ports.parse(ports))
    except ValueError as error:
        raise Error(f"{place}: {error}") from None
    if len(value) > _MAX_VALUE:
        raise Error(f"{place}: the value is over 1 MiB; put the addresses in a set")
    # A label can be given only once, so its lines stand for a flag that is repeated.
    lines = [line.strip() for line in value.splitlines() if line.strip()]
    if not lines:
        raise Error(f"{place}: the value is empty; give {rule.value or 'yes or no'}")
    for line in lines:
        is_quoted = len(line) > 2 and line[0] == line[-1] in "\"'"  # A compose file's list keeps the quotes.
        yield Setting(rule.key, line[1:-1] if is_quoted else line, place, "/", ports)


def settings(labels: Mapping[str, str]) -> list[Setting]:
    return [setting for label, value in labels.items() for setting in _settings_of(label, value)]
