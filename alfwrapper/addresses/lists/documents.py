"""JSON and YAML text as values, within fixed limits, and Select=."""

from __future__ import annotations

import json
import re
from typing import Any

from ...files import shipped
from .entries import Refusal

MAX_DEPTH = 32
MAX_VALUES = 10_000_000  # A parsed value takes up to 100 bytes, however short its text.
TOO_DEEP = f"the file nests more than {MAX_DEPTH} deep; convert it to a prefix per line"
NOT_SPACE = re.compile(r"\S")
# An object arrives as a tuple of pairs, which keeps repeated keys. Numbers stay text.
DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)


def parse(text: str, decoder: json.JSONDecoder = DECODER) -> list[Any]:
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise Refusal(f"the file holds more than {MAX_VALUES:,} values; convert it to a prefix per line")
    documents, end = [], 0
    try:
        while start := NOT_SPACE.search(text, end):
            if start[0] not in "[{":
                raise Refusal("text follows the JSON; remove it", text.count("\n", 0, start.start()) + 1)
            document, end = decoder.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        cut = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
        cause = "is cut short; download it again" if cut else f"is broken at column {error.colno}; correct it"
        raise Refusal(f"the JSON {cause}", error.lineno) from None
    except (RecursionError, ValueError) as error:
        raise Refusal(TOO_DEEP if isinstance(error, RecursionError) else f"the JSON is broken: {error}") from None
    # Keep only the brackets outside strings, and take away one level of them at a time.
    brackets = (re.sub(r"\\.", "", text) if "\\" in text else text).encode()
    brackets = brackets.translate(bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b'[]{}"')))
    brackets = b"".join(brackets.replace(b'""', b"").split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    if brackets:
        raise Refusal(TOO_DEEP)
    return documents


def yaml_as_json(text: str) -> str:
    """Unlike yaml.load(), this keeps repeated keys, makes no number of an IPv6 address, and expands no aliases."""
    yaml = shipped.import_optional("yaml", "python3-yaml")
    parts: list[str] = []
    levels: list[tuple[str, list[str]]] = [("", parts)]  # For each open collection: its brackets and its values.
    try:
        for event in yaml.parse(text, yaml.CBaseLoader):
            if isinstance(event, yaml.AliasEvent):
                raise Refusal("a YAML alias is not read; write its value in its place", event.start_mark.line + 1)
            if isinstance(event, yaml.CollectionStartEvent):
                levels.append(("{}" if isinstance(event, yaml.MappingStartEvent) else "[]", []))
                if len(levels) > MAX_DEPTH + 1:
                    raise Refusal(TOO_DEEP)
            elif isinstance(event, yaml.CollectionEndEvent):
                brackets, values = levels.pop()
                items = map(":".join, zip(values[::2], values[1::2])) if brackets == "{}" else values
                levels[-1][1].append(brackets[0] + ",".join(items) + brackets[1])
            elif isinstance(event, yaml.ScalarEvent) and (levels[1:] or event.value):
                is_key = levels[-1][0] == "{}" and len(levels[-1][1]) % 2 == 0
                is_word = not is_key and not event.style and event.value.lower() in ("true", "false", "null")
                levels[-1][1].append(event.value.lower() if is_word else json.dumps(event.value))
    except yaml.YAMLError as error:
        line = error.problem_mark.line + 1 if hasattr(error, "problem_mark") else 0
        cause = getattr(error, "problem", "it holds a control character")
        raise Refusal(f"the YAML is broken: {cause}; correct it", line) from None
    return "\n".join(parts)


def selected(documents: list[Any], select: str) -> str:
    """What the expression gives for each document, as one JSON array."""
    jmespath = shipped.import_optional("jmespath", "python3-jmespath")
    try:
        results = list(map(jmespath.compile(select).search, documents))
        return json.dumps([item for result in results for item in (result if isinstance(result, list) else [result])])
    except (ValueError, TypeError, RecursionError) as error:
        raise Refusal(f"Select={select} fails: {str(error).splitlines()[0][:200].rstrip(':')}; correct it") from None
