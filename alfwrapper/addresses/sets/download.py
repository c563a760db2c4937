"""One HTTP request, with verified TLS and a limit on size. This runs only in the unprivileged worker."""

from __future__ import annotations

import base64
import email.utils
import http.client
import re
import ssl
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from ... import __version__
from ...errors import Error
from .definition import Source
from .fetching import Failure
from .headers import HARMLESS
from .sources import HOUR, is_loopback_http, origin_of, without_secrets

MAX_BYTES = 64 << 20
_SILENCE = 30  # Seconds that a server may send nothing.
_SECRET_PARAMETER = r"(?i)\d|(auth|key|pass|secret|sig|token).*="
_CUT_OFF = "the download was cut off; try again later"


class Download(NamedTuple):
    body: bytes
    etag: str
    last_modified: str
    is_web_page: bool


class _StrictContext(ssl.SSLContext):
    """In a response with no length, only TLS's closing message tells the end from a broken connection."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["suppress_ragged_eofs"] = False
        return super().wrap_socket(*arguments, **options)


def tls_context() -> ssl.SSLContext:
    context = _StrictContext(ssl.PROTOCOL_TLS_CLIENT)  # This verifies the certificate and the host name.
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options &= ~getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    context.load_default_certs()
    return context


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        stays_on_loopback = is_loopback_http(req.full_url) and is_loopback_http(newurl)
        if urlsplit(newurl).scheme != "https" and not stays_on_loopback:
            raise Error(f"the server redirects to {without_secrets(newurl)[:200]}, which is not https; use another URL")
        # Before Python 3.11, urllib does not know 308, which means the same as 307 for a GET.
        request = super().redirect_request(req, fp, 307 if code == 308 else code, msg, headers, newurl)
        if request and origin_of(newurl) == origin_of(req.full_url):
            request.unredirected_hdrs.update(req.unredirected_hdrs)  # The secrets, which no other server gets.
        return request

    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302


def _login(url: str) -> str:
    parts = urlsplit(url)
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return base64.b64encode(login.encode()).decode() if "@" in parts.netloc else ""


def secrets_of(source: Source) -> list[str]:
    parts = urlsplit(source.value)
    sent = [value for name, value in source.headers if name.lower() not in HARMLESS]
    # A plain word, as in format=addresses, is not hidden, because our own messages use such words.
    pairs = parse_qsl(parts.query, keep_blank_values=True)
    in_query = [value or name for name, value in pairs if re.search(_SECRET_PARAMETER, f"{name}={value}")]
    return [*sent, *in_query, unquote(parts.password or parts.username or ""), _login(source.value)]


def _request(source: Source, etag: str, last_modified: str) -> urllib.request.Request:
    parts = urlsplit(source.value)
    headers = {"User-Agent": f"alfwrapper/{__version__}", "If-None-Match": etag, "If-Modified-Since": last_modified}
    request = urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
        headers={name: value for name, value in headers.items() if value},
    )
    if login := _login(source.value):
        request.add_unredirected_header("Authorization", f"Basic {login}")
    for name, value in source.headers:
        (request.add_header if name.lower() in HARMLESS else request.add_unredirected_header)(name, value)
    return request


def _retry_after(error: urllib.error.HTTPError) -> float:
    """In seconds. The header holds those, or a date."""
    text = error.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_tz(text)
        return email.utils.mktime_tz(date) - time.time() if date else int(text)
    return HOUR if error.code == 429 else 0


def _read(response: http.client.HTTPResponse) -> Download:
    if response.status not in (200, 204):
        raise Error(f"the server answered with status {response.status} instead of the whole list; try again later")
    if response.length is None and not response.chunked and urlsplit(response.url).scheme == "http":
        raise Error("without TLS or a length, a download that is cut off looks whole; have the server send its length")
    too_large = Error(f"the download is larger than {MAX_BYTES >> 20} MiB; use a gzipped or shorter list")
    if (response.length or 0) > MAX_BYTES:
        raise too_large
    body = response.read(MAX_BYTES + 1)
    if len(body) > MAX_BYTES:
        raise too_large
    if response.length:  # The bytes still missing. A read with a limit does not check them.
        raise Error(_CUT_OFF)
    headers = response.headers
    is_web_page = headers.get_content_type() == "text/html"
    return Download(body, headers.get("ETag", ""), headers.get("Last-Modified", ""), is_web_page)


def _explain(error: object) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "check the URL and the clock, or add the issuer to the system's CA certificates"
        return f"the server's certificate is not trusted: {error.verify_message.rstrip('.')}; {fix}"
    if isinstance(error, (http.client.IncompleteRead, ssl.SSLEOFError)) or "UNEXPECTED_EOF" in str(error):
        return _CUT_OFF
    return f"the download failed: {str(getattr(error, 'strerror', None) or error)[:200]}; check the URL and the network"


def download(source: Source, etag: str, last_modified: str, context: ssl.SSLContext) -> Download | None:
    """Returns None if the server says that the list has not changed."""
    # An http_proxy is ignored, because it would take a loopback request off the machine.
    proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context), _SafeRedirects()
    )
    try:
        with opener.open(_request(source, etag, last_modified), timeout=_SILENCE) as response:
            return _read(response)
    except urllib.error.HTTPError as error:
        if error.code == 304 and (etag or last_modified):
            return None
        status = f"{error.code} {http.client.responses.get(error.code, '')}".strip()
        if error.code in (429, 503):
            raise Failure(f"the server answered {status}; try again later", _retry_after(error)) from None
        fix = "check the URL and its key or password" if error.code in (401, 403) else "check the URL, or try later"
        raise Error(f"the server answered {status}; {fix}") from None
    except urllib.error.URLError as error:
        raise Error(_explain(error.reason)) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Error(_explain(error)) from None
