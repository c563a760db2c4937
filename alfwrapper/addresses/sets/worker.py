"""The process that fetches and parses one source, without privilege.

It reads its job as JSON from standard input. It writes one line of JSON, the answer, and then a prefix on each line,
or the location database.
"""

from __future__ import annotations

import json
import os
import pkgutil
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from ...errors import Error
from ...files import shipped
from ...kernel import libc, privileges
from .. import lists
from ..prefixes import codes_of, from_code
from . import headers, hosts
from .definition import Source
from .fetching import Failure

_NOBODY = 65534
_SET_NO_NEW_PRIVS = 38
_LIMITS = {resource.RLIMIT_AS: 2 << 30, resource.RLIMIT_FSIZE: 256 << 20, resource.RLIMIT_CORE: 0}

# Each kind of source has a function that loads what it needs, and returns the step that runs without privilege.
Codes = dict[int, list[int]]  # Prefix.code by IP version.
Result = tuple[dict[str, object], bytes]
Step = Callable[[], Result]


def _rows(codes: Codes) -> bytes:
    """Sorted and without duplicates, so that a list that was only reordered needs no reload."""
    rows = (f"{from_code(version, code)}\n" for version in codes for code in sorted(set(codes[version])))
    return "".join(rows).encode()


def _is_sentence(body: bytes) -> bool:
    """Whether there are words, outside comments and JSON, as in "192.0.2.1 has made too many requests"."""
    return len(body) < 1000 and bool(re.search(rb"(?m)^[^#;/{\"\n]*[A-Za-z]{2} +[A-Za-z]{2}", body))


def _prepare_url(source: Source, job: dict[str, Any]) -> Step:
    from . import download

    # Python or this package may be installed where `nobody` cannot read, so lazy imports happen now.
    for module in pkgutil.iter_modules(lists.__path__, f"{lists.__name__}."):
        import_module(module.name)
    encodings = [f"encodings.{name}" for name in ("idna", "utf_8_sig", "utf_16", "utf_32", "cp437")]
    for name in ("csv", "datetime", "gzip", "zipfile", *encodings):
        import_module(name)
    with suppress(Error):  # A feed that turns out to be YAML reports it.
        shipped.import_optional("yaml", "python3-yaml")
    if source.select:
        shipped.import_optional("jmespath", "python3-jmespath")
    context, secrets = download.tls_context(), download.secrets_of(source)

    def read() -> Result:
        received = download.download(source, job["etag"], job["last_modified"], context)
        if received is None:
            return {"unchanged": True}, b""
        if not received.body.strip() and not source.may_be_empty:
            raise Error("the download is empty; if that is normal for this list, set MayBeEmpty=yes")
        entries = lists.parse_list(
            received.body,
            "download",
            select=source.select,
            match=source.match,
            may_be_empty=source.may_be_empty,
            denies=False,  # A deny rule gets the rows that have ended too.
        )
        if received.body.strip() and received.is_web_page and not entries:
            # Match= finds nothing in an error page, which MayBeEmpty= would otherwise take for an empty list.
            raise Error("the server sent a web page with no addresses; check the URL, or try again later")
        form = "; ".join([entries.description, *entries.warnings])
        texts = {"etag": received.etag, "last_modified": received.last_modified, "form": form}
        if entries.has_expiry:  # It must be read again even if it is unchanged.
            texts.update(etag="", last_modified="")
        answer: dict[str, object] = {name: headers.hide(text, secrets) for name, text in texts.items()}
        is_sentence = len(entries) == 1 and not entries.selection and _is_sentence(received.body)
        answer.update(verdict=entries.verdict, is_sentence=is_sentence, ended=_rows(entries.ended).decode())
        return answer, _rows(entries.codes)

    def fetch() -> Result:
        try:
            return read()
        except Error as error:
            error.args = (headers.hide(str(error), secrets),)
            raise

    return fetch


def _prepare_host(source: Source, job: dict[str, Any]) -> Step:
    name = hosts.encoded(source.value)

    def resolve() -> Result:
        lookup = hosts.resolve(name)
        return {"unanswered": lookup.unanswered}, _rows(codes_of(lookup.addresses))

    return resolve


def _prepare_database(source: Source, job: dict[str, Any]) -> Step:
    from . import download, location

    import_module("encodings.idna")
    library, context = location.Library(job["database"]), download.tls_context()
    source = source._replace(value=library.url)

    def fetch() -> Result:
        is_needed = not library.system_is_current()
        if not (received := is_needed and download.download(source, job["etag"], job["last_modified"], context)):
            return {"unchanged": True}, b""
        return {"etag": received.etag, "last_modified": received.last_modified}, library.verified(received.body)

    return fetch


def _prepare_search(source: Source, job: dict[str, Any]) -> Step:
    from . import location

    library = location.Library(job["database"])

    def search() -> Result:
        facts, networks = library.search(source)
        return facts, _rows(codes_of(networks))

    return search


_PREPARE = {
    "URL": _prepare_url,
    "Host": _prepare_host,
    "Database": _prepare_database,
    "Country": _prepare_search,
    "ASN": _prepare_search,
}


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
        answer, body = step()
    except Error as error:
        answer, body = {"error": str(error), "retry_after": error.retry_after if isinstance(error, Failure) else 0}, b""
    except MemoryError:
        answer, body = {"error": "there is not enough memory to read this list; use a shorter one"}, b""
    sys.stdout.buffer.writelines([f"{json.dumps(answer)}\n".encode(), body])
    return 0
