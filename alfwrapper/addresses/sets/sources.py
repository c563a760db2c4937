"""The kinds of source that a set can have. Each parser raises ValueError with the cause and the fix."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from .. import prefixes, values

MINUTE, HOUR, DAY = 60, 3600, 86400
LISTS = ("File", "URL")  # The kinds that Select= and Match= apply to.
LOCATIONS = ("Country", "ASN")


def _is_address(text: str) -> bool:
    try:
        prefixes.parse_prefix(text)
    except ValueError:
        return False
    return True


def _addresses(text: str) -> list[str]:
    if any(word.startswith("@") for word in values.words(text)):
        raise ValueError("a set cannot contain another set; name both in the rule")
    prefixes.parse_prefixes(text, lambda warning: None, lambda doubt: None)
    return [text]


def _file(text: str) -> list[str]:
    if "://" in text:
        raise ValueError("this is a URL; use URL=")
    return [text]


def _host(word: str) -> str:
    if _is_address(word):
        raise ValueError("this is an address; use Address=")
    name = word.lower()
    shape = re.sub(r"[^\0-\x7f]", "x", name)  # An international name is encoded, and checked, when it is resolved.
    # The resolver would read a name that ends in a number, such as 192.0.2, as an address.
    is_name = re.fullmatch(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*(?!0x)[a-z][a-z0-9_-]{0,62}\.?", shape)
    if len(name) > 254 or not is_name:
        raise ValueError("not a host name; write it like home.example.org, with no port, prefix length or wildcard")
    return name


def _country(word: str) -> str:
    if not re.fullmatch("[A-Za-z]{2}", word):
        raise ValueError("a country is its two-letter ISO 3166 code, like DE")
    if word.upper() == "UK":
        raise ValueError("the United Kingdom's code is GB")
    return word.upper()


def _as_number(word: str) -> str:
    return str(values.number(word.upper().removeprefix("AS"), 1, 2**32 - 1, "an AS number"))


def is_loopback_http(url: str) -> bool:
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    host = parts.hostname or ""
    is_loopback = host in ("localhost", "::1") or (host.startswith("127.") and _is_address(host))
    return parts.scheme == "http" and is_loopback


def _url(url: str) -> list[str]:
    from urllib.parse import urlsplit

    if not re.fullmatch("[!-~]+", url):
        raise ValueError("give one URL on each line, with spaces and non-ASCII characters percent-encoded")
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("not a URL; write it like https://example.org/list.txt, or use File= for a local file")
    if parts.scheme != "https" and not is_loopback_http(url):
        raise ValueError("anyone on the path could change this list; use https (http is allowed on loopback only)")
    return [url]


def origin_of(url: str) -> tuple[str, str | None, int]:
    """The server that a URL names. Secrets go to no other."""
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def without_secrets(url: str) -> str:
    """A URL for messages. The password and the query, where feeds take their tokens, are left out."""
    return re.sub(r"\?.*", "?...", re.sub(r"(?<=//)[^/]*@", "", url))


def _each_word(parser: Callable[[str], str]) -> Callable[[str], list[str]]:
    return lambda text: [parser(word) for word in values.words(text)]


class Kind(NamedTuple):
    parse: Callable[[str], list[str]]
    default_refresh: int = 0  # Seconds. It is 0 for a kind that is read together with the rules.


KINDS = {
    "Address": Kind(_addresses),
    "File": Kind(_file),
    "Host": Kind(_each_word(_host), 5 * MINUTE),
    "URL": Kind(_url, DAY),
    "Country": Kind(_each_word(_country), DAY),
    "ASN": Kind(_each_word(_as_number), DAY),
}
