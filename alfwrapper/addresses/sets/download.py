"""One HTTP request, with verified TLS and a limit on size. This runs only in the unprivileged worker."""

from __future__ import annotations

import base64
import http.client
import ssl
import urllib.error
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ... import __version__
from ...errors import Error
from .sources import is_loopback_http, without_secrets

MAX_BYTES = 64 << 20
_SILENCE = 30  # Seconds that a server may send nothing.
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
        return super().redirect_request(req, fp, 307 if code == 308 else code, msg, headers, newurl)

    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302


def _request(url: str, etag: str, last_modified: str) -> urllib.request.Request:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    headers = {"User-Agent": f"alfwrapper/{__version__}", "If-None-Match": etag, "If-Modified-Since": last_modified}
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(), headers={name: value for name, value in headers.items() if value}
    )
    if credentials:
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    return request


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


def download(url: str, etag: str, last_modified: str, context: ssl.SSLContext) -> Download | None:
    """Returns None if the server says that the list has not changed."""
    # An http_proxy is ignored, because it would take a loopback request off the machine.
    proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context), _SafeRedirects()
    )
    try:
        with opener.open(_request(url, etag, last_modified), timeout=_SILENCE) as response:
            return _read(response)
    except urllib.error.HTTPError as error:
        if error.code == 304 and (etag or last_modified):
            return None
        status = f"{error.code} {http.client.responses.get(error.code, '')}".strip()
        raise Error(f"the server answered {status}; check the URL, or try again later") from None
    except urllib.error.URLError as error:
        raise Error(_explain(error.reason)) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Error(_explain(error)) from None
