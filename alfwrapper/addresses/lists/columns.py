"""What a column or a JSON key holds, going by its name."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal, NamedTuple

# A "length" may be a netmask. An "extent", such as a count or a wildcard mask, could widen an address and is not read.
Role = Literal["address", "start", "end", "length", "extent", "exception", "verdict", "note", "unknown"]


class Cell(NamedTuple):
    name: str  # For messages: "column 2", "'Network'".
    role: Role = "unknown"
    text: str = ""
    line: int = 0


NET = r"(?:ips?|v[46]|inet6?|addr|add?ress(?:es?|en)?|net|netz|network|subnet|prefix|pfx|cidr|range|netblock|host)"
LISTED = r"(?:src|source|client|dst|destination|remote|public|allowed|blocked|banned|denied)"
# Tried in this order, on the name in lower case with _ between its words.
NAMES: dict[Role, str] = {
    "exception": r"(?:.*_)?(?:excl|except|exempt|no_?match|negat|invert|ignor|omit|skip|bypass|unless|remove"
    r"|delete|disabled|inactive|revoked|not_|not$).*",
    "verdict": r"(?:.*_)?(?:action|verdict|policy|decision|effect|access|permission)"
    r"|(?:is_)?(?:allow(?:ed)?|deny|denied|permit|accept|block(?:ed)?|drop|reject|enabled|active)",
    "start": rf"(?:{NET}_?)*(?:start|starting|first|from|begin|low|min)(?:_?{NET})*",
    "end": rf"(?:{NET}_?)*(?:end|ending|last|to|stop|high|max)(?:_?{NET})*",
    "length": rf"(?:{NET}_?)*(?:mask(?:_?(?:len|length|bits))?|p?len|lengths?|bits|slash)"
    r"|(?:prefix|cidr|mask)_?size",
    "extent": rf".*(?:wildcard|inverse|host_?mask).*|(?:{NET}_?)*(?:count|size|num|amount)"
    rf"|(?:n|num|number|count|total)_?(?:of_)?{NET}s?|hosts|(?:.*_)?(?:\w*masks?|(?:prefix|pfx)?len(?:gth)?)(?:_.*)?",
    "address": rf"(?:{LISTED}_?)?{NET}(?:_?{NET})*(?:e?s)?(?:_?(?:list|blocks?))?",
    "note": r"(?:.*_)?(?:notes?|comments?|remarks?|description|reason|score|hits|attacks|reports|confidence|port"
    r"|asn|id|rank|gateway|next_?hop|dns|version|url|hostname|requester|(?:your|request)_ip)",
}
SIDES = {
    "allow": r"allow|white_?list|permit|trusted|safe_?list",
    "deny": r"den[yi]|(?:black|block)_?list|blocked|banned",
}


def _plain_name(name: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[:60]).lower()))


@lru_cache(maxsize=1024)
def role_of(name: str) -> Role:
    # A remark in brackets is dropped. The patterns backtrack on long names.
    plain = _plain_name(re.sub(r" \((?:bits|dotted|decimal|cidr|ipv[46])\)", "", name, flags=re.I))[:40]
    return next((role for role, pattern in NAMES.items() if re.fullmatch(pattern, plain)), "unknown")


@lru_cache(maxsize=1024)
def side_of(name: str) -> str:
    """The verdict that a name such as "whitelist" gives its addresses, if any."""
    return next((side for side, pattern in SIDES.items() if re.search(pattern, _plain_name(name))), "")
