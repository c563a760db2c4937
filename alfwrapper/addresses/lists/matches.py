"""Match=: a regular expression that picks lines, entries or ranges from a text list."""

from __future__ import annotations

import marshal
import os
import re
import signal
from contextlib import suppress
from os.path import abspath

from .entries import AddressList, Refusal
from .rows import HTML, KEY, KEYWORD, Rows
from .tables import Header
from .values import is_address, looks_like_address, not_an_address
from .words import heading_mark

COMMENTS = ("#", "//", "; ")
ENTRY = r"([\da-fA-F]*[.:][\da-fA-F.:/-]+)"
SECONDS, LINES = 2, 10_000  # The processor time that an expression may take for so many lines.
Kept = list[tuple[int, str]]  # Rows, with their lines.


def read_matches(text: str, entries: AddressList, match: str) -> None:
    entries.selection = f"Match={match}"
    try:
        pattern = re.compile(match)
    except (re.error, OverflowError, RecursionError) as error:
        raise Refusal(f"Match={match} is not a regular expression: {error}; correct it") from None
    if pattern.groups > 2:
        raise Refusal(f"Match={match} has more than two groups; write the others as (?:...)")
    if re.match(r"(?i)\s*<(?:!doctype html|html|head|body)", text):
        raise Refusal(HTML)
    lines, rows = zip((0, ""), *_search_in_time(pattern, text.split("\n")))
    entries.to_line = lambda number: lines[number - 1] if number else 0
    for number, row in enumerate(rows[1:], 2) if pattern.groups else ():
        if not is_address(entry := row.partition(" #")[0]) and not KEY.fullmatch(row):
            raise not_an_address(entry).at(number)
    Rows(entries).read("\n".join(rows))


def _holds_address(row: str) -> bool:
    return looks_like_address(row) and not row.lstrip().startswith(COMMENTS)


def _search(pattern: re.Pattern[str], rows: list[str]) -> Kept:
    """The list that the expression leaves. Keys, the header and the rest of a line still say what an entry means."""
    kept, first = [], next((line for line, row in enumerate(rows, 1) if _holds_address(row)), 0)
    for line, row in enumerate(rows, 1):
        if line % LINES == 1:
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        if row.endswith(":") and KEY.fullmatch(row) and not looks_like_address(row):
            kept.append((line, row))
        elif line < first and not pattern.groups:
            kept += [(line, row)] if row.startswith(COMMENTS) or Header(row).fits(rows[first - 1]) else []
        elif row.strip() and not row.lstrip().startswith(COMMENTS) and (matches := list(pattern.finditer(row))):
            rest = (row[: matches[0].start()] + " " + row[matches[-1].end() :]).strip(" \t,;|#")[:1000]
            for found in matches if pattern.groups else ():
                entry = "-".join([group.strip() for group in found.groups() if group is not None])
                comment = f" # {rest}" if rest or entry.endswith((":", "]")) else ""  # It must not pass for a key.
                kept.append((line, f"{rest} {entry}" if KEYWORD.fullmatch(rest) else entry + comment))
            kept += [] if pattern.groups else [(line, row)]
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return kept


def _search_in_time(pattern: re.Pattern[str], rows: list[str]) -> Kept:
    """Python cannot interrupt every search, so a child searches, and the timer's signal ends it."""
    slow = Refusal(f"Match={pattern.pattern} takes too long; anchor it with ^, and do not nest + or * as in (a+)+")

    def give_up(*_: object) -> None:
        raise slow

    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb") as sink:
        try:
            child = os.fork()
        except OSError:  # The process that fetches a feed may not fork. It has an alarm for what this handler misses.
            signal.signal(signal.SIGVTALRM, give_up)
            return _search(pattern, rows)
        if not child:
            try:
                source.close()
                signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
                sink.write(marshal.dumps(_search(pattern, rows)))
                sink.flush()
            finally:
                os._exit(0)
        sink.close()
        answer = source.read()
    with suppress(ChildProcessError):  # A program that uses the library may collect all of its children.
        os.waitpid(child, 0)
    try:
        return list(marshal.loads(answer))
    except EOFError:
        raise slow from None


def advice(text: str, path: str) -> str:
    """A Match= line, only if the rows differ in nothing but their address, so that it loses nothing that they say."""
    lines = text.split("\n") if len(text) < 1 << 20 else []
    rows = list(filter(_holds_address, lines))
    form = rows[1:] and re.fullmatch(rf"([A-Za-z][\w =-]*?[ =:]){ENTRY}((?: [A-Za-z][\w=-]*)*)", rows[0][:200])
    if not form or any(map(heading_mark, {form[1] + form[3], *re.split("[ =]", form[0]), *lines} - {*rows})):
        return ""
    match = f"^{form[1]}{ENTRY}{form[3]}$"
    with suppress(Refusal):
        if all(map(re.compile(match).match, rows)):
            read_matches(text, AddressList(""), match)
            where = f"use the set @NAME, with this in /etc/alfwrapper/sets/NAME.set: [Set]  File={abspath(path)} "
            return f", or {where if path else 'add this to the set:'} Match={match}"
    return ""
