"""The process that fetches and parses one source, without privilege.

It reads its job as JSON from standard input. It writes one line of JSON, the answer, and then a prefix on each line.
"""

from __future__ import annotations

import json
import os
import pkgutil
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from ...errors import Error
from ...files import shipped
from ...kernel import libc, privileges
from .. import lists
from ..prefixes import codes_of, from_code, parse_address, parse_prefix
from .definition import Source

_NOBODY = 65534
_SET_NO_NEW_PRIVS = 38
_LIMITS = {resource.RLIMIT_AS: 2 << 30, resource.RLIMIT_FSIZE: 256 << 20, resource.RLIMIT_CORE: 0}

# Each kind of source has a function that loads what it needs, and returns the step that runs without privilege.
Codes = dict[int, list[int]]  # Prefix.code by IP version.
Result = tuple[dict[str, object], Codes]
Step = Callable[[], Result]


def _rows(codes: Codes) -> str:
    """Sorted and without duplicates, so that a list that was only reordered needs no reload."""
    return "".join(f"{from_code(version, code)}\n" for version in codes for code in sorted(set(codes[version])))


def _prepare_url(source: Source, job: dict[str, Any]) -> Step:
    from . import download

    # Python or this package may be installed where `nobody` cannot read, so lazy imports happen now.
    for module in pkgutil.iter_modules(lists.__path__, f"{lists.__name__}."):
        import_module(module.name)
    for name in ("csv", "gzip", "encodings.idna", "encodings.utf_8_sig", "encodings.utf_16", "encodings.utf_32"):
        import_module(name)
    if source.select:
        shipped.import_optional("jmespath", "python3-jmespath")
    context = download.tls_context()

    def fetch() -> Result:
        received = download.download(source.value, job["etag"], job["last_modified"], context)
        if received is None:
            return {"unchanged": True}, {}
        if not received.body.strip() and not source.may_be_empty:
            raise Error("the download is empty; if that is normal for this list, set MayBeEmpty=yes")
        entries = lists.parse_list(
            received.body,
            "download",
            select=source.select,
            match=source.match,
            may_be_empty=source.may_be_empty,
        )
        if received.body.strip() and received.is_web_page and not entries:
            # Match= finds nothing in an error page, which MayBeEmpty= would otherwise take for an empty list.
            raise Error("the server sent a web page with no addresses; check the URL, or try again later")
        answer: dict[str, object] = {
            "etag": received.etag,
            "last_modified": received.last_modified,
            "form": entries.description,
        }
        return answer, entries.codes

    return fetch


def _prepare_host(source: Source, job: dict[str, Any]) -> Step:
    def resolve() -> Result:
        try:
            answers = socket.getaddrinfo(source.value.encode(), None, type=socket.SOCK_STREAM)
        except OSError as error:
            if source.may_be_empty and error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                return {}, {}
            raise Error(f"cannot resolve the name: {error.strerror}; check the name and the resolver") from None
        addresses = [parse_address(str(answer[4][0])) for answer in answers]
        # Blocking resolvers, and dynamic DNS for a host that is offline, answer 0.0.0.0 or ::.
        return {}, codes_of([address for address in addresses if address.network])

    return resolve


def _prepare_location(source: Source, job: dict[str, Any]) -> Step:
    location = shipped.import_optional("location", "python3-location")

    def search() -> Result:
        try:
            database = location.Database(location.DATABASE_PATH)
        except (OSError, ValueError, RuntimeError):
            fix = "install libloc-database, or run `location update`"
            raise Error(f"cannot read the location database {location.DATABASE_PATH}; {fix}") from None
        query: dict[str, object] = {"asns": [int(source.value)]} if source.key == "ASN" else {}
        if source.key == "Country":
            known = None
            with suppress(ValueError):
                known = database.get_country(source.value)
            if known is None:
                raise Error("no such country; use its two-letter ISO 3166 code")
            query = {"country_codes": [source.value]}
        # Without `flatten`, a network would include the parts of it that belong to another country or AS.
        networks = database.search_networks(flatten=True, **query)
        answer = {"credit": f"{database.vendor} ({database.license})", "data_date": float(database.created_at)}
        return answer, codes_of([parse_prefix(str(network))[0] for network in networks])

    return search


_PREPARE = {"URL": _prepare_url, "Host": _prepare_host, "Country": _prepare_location, "ASN": _prepare_location}


def _lower_limit(limit: int, value: int) -> None:
    current = resource.getrlimit(limit)[0]
    if current == resource.RLIM_INFINITY or value < current:
        resource.setrlimit(limit, (value, value))


def _drop_privileges() -> None:
    for limit, value in _LIMITS.items():
        _lower_limit(limit, value)
    if os.geteuid() == 0:
        try:
            privileges.become(_NOBODY, _NOBODY, [])
        except OSError:
            raise Error("cannot switch to the user nobody; run this with CAP_SETUID and CAP_SETGID") from None
    privileges.give_up()
    privileges.hide_memory()
    libc.syscall("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _lower_limit(resource.RLIMIT_NPROC, 0)


def main() -> int:
    job = json.load(sys.stdin)
    signal.alarm(job["seconds"])  # This ends the process even if its parent is gone.
    source = Source(*job["source"])
    try:
        step = _PREPARE[source.key](source, job)
        _drop_privileges()
        answer, codes = step()
        rows = _rows(codes)
    except Error as error:
        answer, rows = {"error": str(error)}, ""
    except MemoryError:
        answer, rows = {"error": "there is not enough memory to read this list; use a shorter one"}, ""
    sys.stdout.write(f"{json.dumps(answer)}\n{rows}")
    return 0
