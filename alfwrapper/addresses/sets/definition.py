"""Finds and parses a set's file."""

from __future__ import annotations

import os
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ...errors import Error
from ...files import ini
from ...files.text import decode, read_bytes
from .. import values
from . import headers, sources

SECTION = "Set"
SYSTEM_FOLDER = "/etc/alfwrapper/sets"
SHIPPED_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "shipped")
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_OPTIONS = ("Select", "Match", "Refresh", "MayBeEmpty", "AcceptOldData")
_HEADERS = ("Header", "HeaderFile")
_KEYS = {key.lower(): key for key in (*sources.KINDS, *_OPTIONS, *_HEADERS)}
_LEFT_OUT = "(left out)"
_APPLIES_TO = {
    **dict.fromkeys(["Select", "Match"], sources.LISTS),
    **dict.fromkeys(_HEADERS, ("URL",)),
    "AcceptOldData": sources.LOCATIONS,
}

_Value = TypeVar("_Value")


class Source(NamedTuple):
    """One Address= line, or one file, host name, URL, country or AS number."""

    key: str
    value: str
    place: str
    refresh: float = 0  # Seconds. It is 0 for a source that is read together with the rules.
    select: str = ""
    match: str = ""
    may_be_empty: bool = False
    accept_old_data: bool = False
    headers: tuple[tuple[str, str], ...] = ()  # Names and values. The values are secret.
    header_files: tuple[str, ...] = ()

    @property
    def selection(self) -> list[str]:
        """The lines that can decide which part of a list the source is, without their secrets."""
        expressions = [f"{key}={value}" for key, value in (("Select", self.select), ("Match", self.match)) if value]
        names = sorted({f"Header={name.lower()}:" for name, _ in self.headers})
        return [*expressions, *names, *(f"HeaderFile={path}" for path in self.header_files)]

    def __str__(self) -> str:
        return f"{self.key}={sources.without_secrets(self.value) if self.key == 'URL' else self.value}"


class Definition(NamedTuple):
    name: str
    path: str
    sources: list[Source]
    text: str  # The whole file, to parse again later. The values of Header= are left out, but URLs are whole.
    warnings: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # Causes for refusing the set, unless it was in force like this before.

    @property
    def fetched_sources(self) -> list[Source]:
        return [source for source in self.sources if source.refresh]


def folders() -> list[str]:
    """Where sets are looked for. The first file with the right name is used."""
    if os.geteuid() == 0:
        return [SYSTEM_FOLDER, SHIPPED_FOLDER]
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [f"{config}/alfwrapper/sets", SYSTEM_FOLDER, SHIPPED_FOLDER]


def _find(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise Error(f"@{name[:100]}: a set's name has up to 64 letters, digits and _.- and does not start with . or -")
    for folder in folders():
        path = f"{folder}/{name}.set"
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            # A system service's user often has a home that it cannot enter. Any other folder may hide an override.
            if folder != SYSTEM_FOLDER and not os.path.exists(folder):
                continue
            raise Error(f"{path}: {error.strerror}; make the folder readable") from None
        return path
    from difflib import get_close_matches
    from glob import glob

    known = [file[len(folder) + 1 : -len(".set")] for folder in folders() for file in glob(f"{folder}/*.set")]
    likely = get_close_matches(name.lower(), known, 1, 0.7)
    fix = f"did you mean @{likely[0]}? If not, create" if likely else "create"
    raise Error(f"@{name}: no such set; {fix} {folders()[0]}/{name.removesuffix('.set')}.set")


def _read_text(path: str) -> str:
    """systemd never reads a set, so it may be UTF-16 too."""
    data = read_bytes(path, ini.MAX_BYTES, "a set's file")
    if len(data) > ini.MAX_BYTES:
        raise Error(f"{path}: over 4 MiB; put long lists in a file of their own, with File=")
    with suppress(UnicodeError):
        if "\0" not in (text := decode(data, "surrogateescape")):
            return text
    raise Error(f"{path}:1: this is binary, or text that was cut short; save it as UTF-8")


def _unknown_key(key: str) -> str:
    from difflib import get_close_matches

    likely = get_close_matches(key.lower(), _KEYS, 1)
    fix = f"did you mean {_KEYS[likely[0]]}=?" if likely else f"the keys are {', '.join(_KEYS.values())}"
    return f"unknown key {key}=; {fix}"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" else text


def _value(key: str, text: str) -> str:
    if key == "Match":  # A # and quotes can be parts of a pattern.
        return text
    if key != "Header" or text.startswith(("'", '"', "#")):
        text = ini.without_comment(text)
    return text if key == "Select" else _unquoted(text)


def _lines(path: str, content: str) -> list[ini.Line]:
    """Unlike systemd, this refuses what it does not understand, so that no source is lost in silence."""
    for number, text in enumerate(map(str.strip, content.splitlines()), 1):
        is_setting = not text.lower().startswith(("#", ";", "match", "header"))
        if is_setting and text.endswith("\\") and ini.without_comment(text) != text:
            raise Error(f"{path}:{number}: the \\ would make the next line a part of this comment; remove it")
    lines, in_section = [], False
    for number, text in ini.logical_lines(content):
        name, equals, value = (part.strip() for part in text.strip().partition("="))
        if name.startswith("["):
            if "".join(ini.without_comment(text).split()).lower() != f"[{SECTION}]".lower():
                cause = f"the only section header is [{SECTION}], on a line of its own"
                raise Error(f"{path}:{number}: {name[:100]}: {cause}")
            in_section = True
        elif not name and not equals:
            continue
        elif not equals or not re.fullmatch(r"[A-Za-z _-]{1,20}", name):  # It may be a secret, so it is not quoted.
            raise Error(f"{path}:{number}: write KEY=VALUE, like Address=192.0.2.0/24; a plain list goes in File=")
        elif (key := _KEYS.get(name.lower())) is None:
            raise Error(f"{path}:{number}: {_unknown_key(name)}")
        elif not in_section:
            raise Error(f"{path}:{number}: {key}= does nothing here; put it under [{SECTION}]")
        else:
            lines.append(ini.Line(SECTION, key, _value(key, value), path, number))
    return lines


def _parse(line: ini.Line, parser: Callable[[str], _Value]) -> _Value:
    try:
        return parser(line.value)
    except ValueError as error:
        shown = Source(line.key, "..." if line.key == "Header" else line.value, line.place)
        raise Error(f"{line.place}: {str(shown)[:100]}: {error}") from None


def _check_match(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}; use Python's syntax") from None
    if groups > 2:
        raise ValueError("a pattern has at most two groups; write the others as (?:...)")
    return pattern


def _options(lines: list[ini.Line]) -> dict[str, ini.Line]:
    options: dict[str, ini.Line] = {}
    keys = {line.key for line in lines}
    for line in lines:
        if line.key in options:
            raise Error(f"{line.place}: {line.key}= applies to the whole set; give it once, or make a second set")
        if (kinds := _APPLIES_TO.get(line.key)) and keys.isdisjoint(kinds) and not keys.isdisjoint(sources.KINDS):
            wanted = " and ".join(f"{kind}=" for kind in kinds)
            raise Error(f"{line.place}: {line.key}= applies to {wanted}; add such a source, or remove this line")
        if line.key in _OPTIONS:
            options[line.key] = line
    return options


def _sources(lines: list[ini.Line], options: dict[str, ini.Line], folder: str) -> Iterator[Source]:
    def is_set(key: str) -> bool:
        return key in options and _parse(options[key], values.boolean)

    select = options["Select"].value if "Select" in options else ""
    match = _parse(options["Match"], _check_match) if "Match" in options else ""
    refresh = _parse(options["Refresh"], values.duration) / values.SECOND if "Refresh" in options else 0
    common = Source("", "", "", may_be_empty=is_set("MayBeEmpty"), accept_old_data=is_set("AcceptOldData"))
    given = tuple(_parse(line, headers.parse) for line in lines if line.key == "Header")
    files = tuple(os.path.join(folder, line.value) for line in lines if line.key == "HeaderFile")
    servers = set()
    for line in (line for line in lines if line.key in sources.KINDS):
        kind = sources.KINDS[line.key]
        for value in _parse(line, kind.parse):
            source = common._replace(key=line.key, value=value, place=line.place)
            if kind.default_refresh:
                source = source._replace(refresh=refresh or kind.default_refresh)
            if line.key in sources.LISTS:
                source = source._replace(select=select, match=match)
            if line.key == "File":
                source = source._replace(value=os.path.join(folder, value))
            if line.key == "URL" and (given or files):
                source = source._replace(headers=given, header_files=files)
                servers.add(sources.origin_of(value))
                if len(servers) > 1:
                    raise Error(f"{line.place}: a second server would get the set's headers; give it a set of its own")
            yield source


def _doubts(path: str, text: str, written: list[ini.Line], keys: set[str]) -> Iterator[str]:
    for line in (line for line in written if not line.value):
        yield f"{line.place}: {line.key}= is empty; fill it in, or remove it with the lines that it should clear"
    if keys.isdisjoint(["Select", "Match"]) and not keys.isdisjoint(sources.LISTS):
        for number, row in enumerate(text.splitlines(), 1):
            if found := re.match(r"(?i)\s*[#;][#;\s]*(select|match)\s*=", row):
                cause = f"with {found[1].title()}= commented out, the set has the whole list"
                yield f"{path}:{number}: {cause}; restore the line, or delete it if that is right"


def _without_header_values(text: str, lines: list[ini.Line]) -> str:
    """Each line keeps its number. Comments go too, since they may hold earlier values."""
    names = {line.number: line.value.partition(":")[0] for line in lines if line.key == "Header"}
    if not any(names.values()):
        return text
    rows = {number: row for number, row in ini.logical_lines(text) if row}
    rows.update({number: f"Header={name}: {_LEFT_OUT}" for number, name in names.items() if name})
    return "".join(f"{rows.get(number, '')}\n" for number in range(1, max(rows) + 1))


def headers_of(source: Source) -> list[tuple[str, str]]:
    """Those to send now. If the source was parsed from a Definition.text, their values come from the set's file."""
    given = list(source.headers)
    if any(value == _LEFT_OUT for _, value in given):
        path = source.place.rpartition(":")[0]
        present = {each.value: each.headers for each in parse_definition("", path, _read_text(path)).sources}
        if [name for name, _ in present.get(source.value, ())] != [name for name, _ in given]:
            raise Error(f"{path}: URL= or Header= has changed since it was loaded; run `alfwrapper reload --all`")
        given = list(present[source.value])
    return [*given, *(header for path in source.header_files for header in headers.read_file(path))]


def parse_definition(name: str, path: str, text: str) -> Definition:
    """This reads no file. `path` is for messages, and relative paths start at its folder."""
    written = _lines(path, text)
    lines = ini.effective(written, SECTION)
    options = _options(lines)
    found: dict[tuple[str, str], Source] = {}
    for source in _sources(lines, options, os.path.dirname(path)):
        found.setdefault((source.key, source.value), source)
    warnings = []
    if not found and not ("MayBeEmpty" in options and values.boolean(options["MayBeEmpty"].value)):
        if not re.search(rf"(?im)^\s*[#;][#;\s]*({'|'.join(sources.KINDS)})\s*=", text):
            raise Error(f"{path}:1: the set has no sources; add a line like Address=192.0.2.0/24 under [{SECTION}]")
        warnings.append(f"{path}:1: every source is commented out, so the set is empty")
    if (match := options.get("Match")) and re.search(r"\s#", match.value):
        fix = "give a comment a line of its own, or write [#]"
        warnings.append(f"{match.place}: the # and what follows it are read as a part of the pattern; {fix}")
    doubts = _doubts(path, text, written, {line.key for line in lines})
    kept = _without_header_values(text, written)
    return Definition(name, path, list(found.values()), kept, tuple(warnings), tuple(doubts))


def lost_from(before: list[str], after: list[str]) -> str:
    """Which line of a source's selection is gone or cut short, if any. A line that was rewritten is not lost."""
    for old in (line for line in before if line not in after):
        key = old.partition("=")[0]
        # One key can take the other's place, as when a token moves into a file.
        family = _HEADERS if key in _HEADERS else (key,)
        new = [line for line in after if line not in before and line.partition("=")[0] in family]
        if not new:
            return f"{key}= line is gone or empty"
        if any(map(old.startswith, new)):
            return f"{key}= line is cut short"
    return ""


def _words(definition: Definition) -> set[tuple[str, str]]:
    return {
        (source.key, word)
        for source in definition.sources
        for word in (values.words(source.value) if source.key == "Address" else [source.value])
    }


def widening(before: Definition, after: Definition) -> str:
    """How the set may have gained addresses through text that was lost, and not through text that was written."""
    earlier = {(source.key, source.value): source for source in before.sources}
    for source in after.sources:
        if (old := earlier.get((source.key, source.value))) and (lost := lost_from(old.selection, source.selection)):
            return f"{after.path}: the {lost}, so @{after.name} may hold more than it did"
    old_words, new_words = _words(before), _words(after)
    gone = sorted(old_words - new_words)
    for key, word in sorted(new_words - old_words):
        at = bisect(gone, (key, word))  # The words that start with this one follow it.
        if at < len(gone) and gone[at][0] == key and gone[at][1].startswith(word):
            shown = Source(key, word, "")
            return f"{after.path}: {shown} is what stood there before, cut short, so @{after.name} has other addresses"
    return ""


def read_definition(name: str) -> Definition:
    path = _find(name)
    return parse_definition(name, path, _read_text(path))
