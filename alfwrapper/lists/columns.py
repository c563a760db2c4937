"""What a column or a JSON key holds, going by its name or, for plain numbers, by its values."""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import lru_cache

from alfwrapper.lists.entries import Refusal
from alfwrapper.lists.values import Value
from alfwrapper.parsing.prefixes import BITS


class Role(Enum):
    ADDRESS = auto()
    START = auto()
    END = auto()
    LENGTH = auto()  # A prefix length or a netmask.
    EXTENT = auto()  # May widen the address in a way that is not read: a count, a wildcard mask.
    EXCEPTION = auto()
    VERDICT = auto()
    NOTE = auto()  # Known to have no bearing on the addresses.
    UNKNOWN = auto()


NET = r"(?:ips?|v[46]|inet6?|addr|add?ress(?:es?|en)?|net|netz|network|subnet|prefix|pfx|cidr|range|netblock|host)"
LISTED = r"(?:src|source|client|dst|destination|remote|public|allowed|blocked|banned|denied)"
# Tried in this order, on the name in lower case with _ between its words.
NAMES = {
    Role.EXCEPTION: r"(?:.*_)?(?:excl|except|exempt|no_?match|negat|invert|ignor|omit|skip|bypass|unless|remove"
    r"|delete|disabled|inactive|revoked|not_|not$).*",
    Role.VERDICT: r"(?:.*_)?(?:action|verdict|policy|decision|effect|access|permission)"
    r"|(?:is_)?(?:allow(?:ed)?|deny|denied|permit|accept|block(?:ed)?|drop|reject|enabled|active)",
    Role.START: rf"(?:{NET}_?)*(?:start|starting|first|from|begin|low|min)(?:_?{NET})*",
    Role.END: rf"(?:{NET}_?)*(?:end|ending|last|to|stop|high|max)(?:_?{NET})*",
    Role.LENGTH: rf"(?:{NET}_?)*(?:mask(?:_?(?:len|length|bits))?|p?len|lengths?|bits|slash)"
    r"|(?:prefix|cidr|mask)_?size",
    Role.EXTENT: rf".*(?:wildcard|inverse|host_?mask).*|(?:{NET}_?)*(?:count|size|num|amount)"
    rf"|(?:n|num|number|count|total)_?(?:of_)?{NET}s?|hosts|(?:.*_)?(?:\w*masks?|(?:prefix|pfx)?len(?:gth)?)(?:_.*)?",
    Role.ADDRESS: rf"(?:{LISTED}_?)?{NET}(?:_?{NET})*(?:e?s)?(?:_?(?:list|blocks?))?",
    Role.NOTE: r"(?:.*_)?(?:notes?|comments?|remarks?|description|reason|score|hits|attacks|reports|confidence|port"
    r"|asn|id|rank|gateway|next_?hop|dns|version|url|hostname|requester|(?:your|request)_ip)",
}
SIDES = {
    "allow": r"allow|white_?list|permit|trusted|safe_?list",
    "deny": r"den[yi]|(?:black|block)_?list|blocked|banned",
}
SETTLED = 100
USUAL_LENGTHS = {4: range(16, 31), 6: (48, 56, 64)}


def plain_name(name: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name[:60]).lower())
    return "_".join(words)


@lru_cache(maxsize=1024)
def role_of(name: str) -> Role:
    # A remark in brackets is dropped. The patterns backtrack on long names.
    plain = plain_name(re.sub(r" \((?:bits|dotted|decimal|cidr|ipv[46])\)", "", name, flags=re.I))[:40]
    return next((role for role, pattern in NAMES.items() if re.fullmatch(pattern, plain)), Role.UNKNOWN)


@lru_cache(maxsize=1024)
def side_of(name: str) -> str:
    """The verdict that a name such as "whitelist" gives its addresses, if any."""
    return next((side for side, pattern in SIDES.items() if re.search(pattern, plain_name(name))), "")


class Numbers:
    """Tells a column of scores from one of lengths or counts, when no name does.

    Beside a length or a count stands the first address of a block of that size. Beside a score, seldom.
    """

    def __init__(self) -> None:
        self._lead: dict[str, int] = {}  # Rows that fit no block, less those that fit one.
        self._suspect: dict[str, tuple[int, int]] = {}

    def are_scores(self, column: str) -> bool:
        """Whether the matter is settled, so that further rows need not be seen."""
        return self._lead.get(column, 0) >= SETTLED

    def see(self, column: str, address: Value, number: int, line: int) -> None:
        if self.are_scores(column):
            return
        widens = _widens(address, number)
        if widens:
            self._suspect.setdefault(column, (line, number))
        # 32 or 1 beside an address suits both readings.
        if widens or number not in (BITS[address.version], 1):
            self._lead[column] = self._lead.get(column, 0) + (-1 if widens else 1)

    def check(self) -> None:
        for column, (line, number) in self._suspect.items():
            if self._lead[column] <= 0:
                raise Refusal(
                    f"the {number} in {column} may be a prefix length or a count of addresses; write prefixes like "
                    "192.0.2.0/24, or name the columns, as in address,prefix_length or address,score",
                    line,
                )


def _widens(address: Value, number: int) -> bool:
    bits, start = BITS[address.version], address.first
    as_length = 4 <= number < bits and start % (1 << bits - number) == 0
    as_count = number >= 8 and start % number == 0 and number & number - 1 == 0
    as_blocks = number > 1 and start % 256 == 0  # Counts need not be powers of two.
    as_end = 0 < number - start < 1 << 24 < start
    return as_length or as_count or as_blocks or as_end or number in USUAL_LENGTHS[address.version]
