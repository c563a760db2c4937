"""What the name of a column or key means, and what a note or heading says about its addresses."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple


class Cell(NamedTuple):
    name: str  # For messages: "column 2", "'Network'".
    role: str = "unknown"  # A key of ROLES, "unknown" or "comment".
    text: str = ""


# The cell that gave each mark. "allow" and "deny" are verdicts, which all rows or none must have. "allow?" and "deny?"
# are mentions, which need only agree. "off" takes an address out of the list, and "date" is an expiry that is unclear.
Marks = dict[str, Cell]

NET = r"(?:ips?|v[46]|inet6?|addr|add?ress(?:es?|en)?|net|netz|network|subnet|prefix|pfx|cidr|range|netblock|host)"
SOURCE = r"(?:src|source|client|dst|destination|remote|public|allowed|blocked|banned|denied)"
VERBS = {"allow": "allow|permit|accept|pass", "deny": "deny|drop|reject|block|ban"}
SIDES = {
    "allow": r"allowed|permitted|(?:white|allow|safe)[ _-]?list(?:ed)?",
    "deny": r"denied|blocked|banned|rejected|(?:black|block|deny|ban)[ _-]?list(?:ed)?",
}
VERDICT = "|".join([*SIDES.values(), *VERBS.values()])
SAID = re.compile(rf"(?:\w+[=:] ?)?({VERDICT})(?: (?:all|any|in|out|from)\b.*)?")
# Within a note, a "block" or a "pass" is no verdict.
MENTION = re.compile(rf"(?<![\w./-])({SIDES['allow']}|{SIDES['deny']}|allow|permit|deny|reject|drop$)\b")
ON = r"active|actif|aktiv|activo|attivo|ativo|actief|enabled?|valid|approved|authori[sz]ed|current|in[ _]use"
YES = re.compile(rf"{ON}|yes|y|true|1|200|x|on|ok|success|online|up|live|allocated|assigned|oui|ja|s[ií]|wahr|vrai")
NO = re.compile(r"no|false|off|non|nein|nee|nej|não|falsch|faux")
OFF = re.compile(
    r"(?<![^\W_])(?<!\w\.)(?:revoked|inactive|disabled(?!=(?:no|false))|expired|deactivated|suspended|withdrawn"
    rf"|inaktiv|inactif|(?:not|never|no longer|don't) (?:yet |be )?(?:{ON}|{VERDICT})|(?:{ON})[=:] ?(?:{NO.pattern}|0))"
    r"(?![^\W_]|[\w-]{0,60}\.\w)"
)
# These mark a row only if they stand alone, since "moved from the former office" is an ordinary note.
OFF_ALONE = re.compile("former|retired|removed?|deleted?|obsolete|cancell?ed|pending|absent|ignored?|skip|bypass")
# These leave no doubt that it is the entry itself that has ended.
ENDED = re.compile(
    r"(?:(?:status|access)[=:]? ?)?(?:revoked|inactive|disabled|expired|deactivated|suspended|withdrawn|terminated"
    r"|removed|deleted|retired)(?: (?:on|since|by|in) .*| \d.*)?"
)
NEGATED = re.compile(rf"\b(?:not|never|no longer|don't) (?:yet |be )?({VERDICT})\b")
EXCEPTION = re.compile(r"^!|~~|\b(?:except\w*|excl|exclud\w+|nomatch|exempt|dunno|unblock\w*)\b|^(?:not|but)$")
EXPIRY = re.compile(r"\b(?:expir\w+|exp|until|till|ends|valid (?:to|through|thru))\b\D{0,12}(\d.{0,30})", re.I)
BRIEF = re.compile(r"\W*(?:[^\W\d]+\b[^\w,;|\t]*){1,3}")  # A comment this short is a heading.
# Tried in this order, on the name in lower case with _ between its words. An "extent" is not read.
ROLES = {
    "expiry": r"(?:.*_)?(?:expir(?:es?|y|ation)|until|valid_(?:to|thru|through)|not_after|end_date)(?!_in\b)(?:_.*)?",
    "exception": r"(?:.*_)?(?:excl|except|exempt|no_?match|negat|invert|ignor|omit|skip|bypass|unless|remove"
    r"|delete|disabled|inactive|revo[kc]|expired|suspended|deactivated|not_|not$).*",
    "verdict": r"(?:.*_)?(?:action|verdict|policy|decision|effect|access|permission)",
    "switch": rf"(?:is_)?(?:{ON}|{VERDICT})",
    "status": r"(?:.*_)?status|statut|estado",
    "start": rf"(?:{NET}_?)*(?:start|starting|first|from|begin|low|min)(?:_?{NET})*",
    "end": rf"(?:{NET}_?)*(?:end|ending|last|to|stop|high|max)(?:_?{NET})*",
    "length": rf"(?:{NET}_?)*(?:mask(?:_?(?:len|length|bits))?|p?len|lengths?|bits|slash)|(?:prefix|cidr|mask)_?size",
    "extent": rf".*(?:wildcard|inverse|host_?mask).*|(?:{NET}_?)*(?:count|size|num|amount)"
    rf"|(?:n|num|number|count|total)_?(?:of_)?{NET}s?|hosts|(?:.*_)?(?:\w*masks?|(?:prefix|pfx)?len(?:gth)?)(?:_.*)?",
    "address": rf"(?:{SOURCE}_?)?{NET}(?:_?{NET})*(?:e?s)?(?:_?(?:list|blocks?))?",
    "note": r"(?:.*_)?(?:notes?|comments?|remarks?|description|reason|score|hits|attacks|reports|confidence|port"
    r"|asn|id|rank|gateway|next_?hop|dns|version|url|hostname|requester|(?:your|request)_ip)",
}


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name[:500]).lower()))


@lru_cache(maxsize=1024)
def role_of(name: str) -> str:
    # A remark in brackets is dropped. The patterns backtrack on long names.
    plain = _plain(re.sub(r"(?i) \((?:bits|dotted|decimal|cidr|ipv[46])\)", "", name))[:40].replace(" ", "_")
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), "unknown")


@lru_cache(maxsize=1024)
def heading_mark(name: str) -> str:
    """What a heading, a key or a column's name says about the addresses under it."""
    plain = _plain(name)
    if OFF.search(plain) or EXCEPTION.search(plain) or OFF_ALONE.fullmatch(re.sub(r" \w+s$", "", plain)):
        return "off"
    words = {"allow": "allow|permit|trusted", "deny": "deny"}  # A "block" is also a network, and a "drop" a place.
    sides = [side for side in SIDES if re.search(rf"\b(?:{SIDES[side]}|{words[side]})|^(?:{VERBS[side]})$", plain)]
    return "off" if sides[1:] else "".join(sides)


def marks_under(name: str, is_mention: bool = False) -> Marks:
    mark = heading_mark(name)
    return {f"{mark}?" if is_mention and mark != "off" else mark: Cell("", text=name.strip("' "))} if mark else {}


def marks_of(cells: Iterable[Cell]) -> Marks:
    return {mark: cell for cell in cells if (mark := mark_of(cell))}


def mark_of(cell: Cell) -> str:
    """What a cell that holds no entry says about its row."""
    role, text = cell.role, cell.text.lower().strip(" ()[].*")
    if role == "exception":
        return "" if text in ("", "0", "-", "none", "null", "n") or NO.fullmatch(text) else "off"
    if role == "switch":
        return heading_mark(cell.name) if YES.fullmatch(text) else "off" if text or not heading_mark(cell.name) else ""
    if role == "expiry" or (role == "end" and re.search(r"\d[./-]\d+[./-]\d", text)):
        return "" if text in ("", "0", "-", "none", "null", "never", "n/a", "permanent") else _date_mark(cell.text)
    if (
        OFF.search(text)
        or OFF_ALONE.fullmatch(text)
        or ENDED.fullmatch(text)
        or (role != "comment" and EXCEPTION.search(text))
    ):
        return "off"
    expiry = EXPIRY.search(cell.text)
    if expiry and re.search(r"20\d\d|\d[./-]\d+[./-]\d", expiry[1]) and (mark := _date_mark(expiry[1])):
        return mark
    if said := SAID.fullmatch(text):
        return heading_mark(said[1]) + ("?" if role == "comment" else "")
    if said := MENTION.search(text) if cell.name == "the note" else MENTION.match(text):
        return heading_mark(said[1]) + "?"
    if role in ("verdict", "status"):
        return "" if not text or (role == "status" and YES.fullmatch(text)) else "off"
    return "off" if role == "unknown" and NO.fullmatch(text) and cell.text != "NO" else ""  # NO is Norway.


def has_ended(cell: Cell) -> bool:
    """For a cell that gave the mark "off": whether it surely says that its entry was revoked or has expired."""
    text, name = cell.text.lower().strip(" #/;:()[].*"), _plain(cell.name)
    if cell.role == "switch":
        return bool(re.search(ON, name) and (NO.fullmatch(text) or text == "0"))
    if cell.role == "exception":
        return bool(ENDED.search(name) and (YES.fullmatch(text) or re.match(r"\d{4}-", text)))
    return cell.role in ("expiry", "end") or bool(ENDED.fullmatch(text) or EXPIRY.match(text))


def is_harmless(cell: Cell, denies: bool) -> bool:
    """For a cell that gave the mark "off": whether it is a note that fits the rule, like "never block" beside a friend.

    In a deny list, a sentence such as "tried an expired password" only says why the address is there.
    """
    text = cell.text.lower()
    if cell.role not in ("note", "comment", "unknown") or has_ended(cell) or EXCEPTION.search(text):
        return False
    if any((heading_mark(verdict) == "allow") != denies for verdict in NEGATED.findall(text)):
        return False
    if denies:
        return len(text.strip(" #").split()) > 1
    return bool(NEGATED.search(text)) and not OFF.search(NEGATED.sub("", text))


def _date_mark(text: str) -> str:
    """A date without a time lasts through its day. Only the year is taken from a date that is not in ISO 8601 form."""
    if re.fullmatch(r"[0-9]{10}(?:[0-9]{3})?", text):
        return "off" if int(text[:10]) < time.time() else ""
    if found := re.match(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)[\d:.]*(Z|[+-]\d\d:\d\d)?)?", text.replace("/", "-")):
        day, clock, zone = found.groups("")
        try:
            end = datetime.fromisoformat(f"{day}T{clock or '23:59'}:59{zone.replace('Z', '+00:00')}")
            return "off" if end < datetime.now(end.tzinfo) else ""
        except ValueError:
            return "date"
    year, now = re.search(r"(?<!\d)(?:19|[2-9]\d)\d\d(?!\d)", text), time.localtime().tm_year
    return "date" if not year or int(year[0]) == now else "off" if int(year[0]) < now else ""
