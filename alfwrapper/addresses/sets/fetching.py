"""Starts a worker for one source, and reads its answer without trusting it."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import Error, printable
from ...files import shipped
from ..prefixes import parse_prefix
from .definition import Source, headers_of
from .sources import DAY
from .store import State

TIME_LIMIT = 120  # Seconds for one source, parsing included.
_ENVIRONMENT = ("SSL_CERT_FILE", "SSL_CERT_DIR", "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY")
_MAX_TEXT = 600
_MAX_DATE = 2.0**35
_MAX_WAIT = 2 * DAY


class Failure(Error):
    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # For how many seconds the server asked to be left alone.


class Answer(NamedTuple):
    body: bytes | None  # A prefix on each line, or the location database. None if nothing has changed.
    facts: State
    verdict: str
    unanswered: list[int]  # As in hosts.Lookup.
    ended: tuple[str, ...] = ()  # As in AddressList.


def _memory_file() -> int:
    return os.memfd_create("alfwrapper-update")


def _parse_answer(output: bytes, is_list: bool) -> Answer:
    header, _, body = output.partition(b"\n")
    try:
        fields = json.loads(header[: 16 << 20])
        if "error" in fields:
            wait = float(min(max(0, int(fields.get("retry_after", 0))), _MAX_WAIT))
            raise Failure(printable(str(fields["error"])[:_MAX_TEXT]), wait)
        texts: dict[str, Any] = {
            name: printable(fields.get(name, "")[:_MAX_TEXT]) for name in ("etag", "last_modified", "form", "credit")
        }
        facts = State(**texts, data_date=float(fields.get("data_date", 0)), is_sentence=bool(fields.get("is_sentence")))
        verdict = fields.get("verdict", "")
        unanswered = [version for version in (4, 6) if version in fields.get("unanswered", ())]
        ended = tuple(str(parse_prefix(text)[0]) for text in fields.get("ended", "").split())
        is_plain = not is_list or re.fullmatch(rb"[0-9a-f.:/\n]*", body)
        if is_plain and 0 <= facts.data_date < _MAX_DATE and verdict in ("", "allow", "deny"):
            return Answer(None if fields.get("unchanged") else body, facts, verdict, unanswered, ended)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    raise Error("the process that fetched it gave a malformed answer; try again")


class Fetch:
    """A running worker. `known` holds the validators for a conditional request."""

    def __init__(self, source: Source, known: State, database: str) -> None:
        self._deadline = time.monotonic() + TIME_LIMIT + 5
        self._is_list = source.key != "Database"
        self._output, self._errors = _memory_file(), _memory_file()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            job = {"etag": known.etag, "last_modified": known.last_modified, "database": database}
            self._start({**job, "source": source._replace(headers=tuple(headers_of(source)))})
        except Error as error:
            self._not_started = str(error)
        except OSError as error:
            self._not_started = f"no process could be started to fetch it: {error.strerror}; try again"

    def _start(self, job: dict[str, object]) -> None:
        # A URL may hold a token, so the job is not on the command line.
        with open(_memory_file(), "w+") as job_file:
            json.dump({**job, "seconds": TIME_LIMIT}, job_file)
            job_file.seek(0)
            self._process = subprocess.Popen(
                shipped.python("addresses.sets.worker"),
                stdin=job_file,
                stdout=self._output,
                stderr=self._errors,
                cwd="/",
                env={name: os.environ[name] for name in _ENVIRONMENT if name in os.environ},
                start_new_session=True,
            )

    def is_finished(self) -> bool:
        if self._process is None:
            return True
        if time.monotonic() > self._deadline:
            self._process.kill()
        return self._process.poll() is not None

    def answer(self) -> Answer:
        """What the finished worker found. If it failed, this raises Error."""
        if self._process is None:
            raise Error(self._not_started)
        status = self._process.returncode
        if status == -signal.SIGALRM or (status and time.monotonic() > self._deadline):
            raise Error(f"it took longer than {TIME_LIMIT} seconds; check the server and the network")
        if status:
            last_line = os.pread(self._errors, 1 << 16, 0).decode(errors="replace").strip().rpartition("\n")[2]
            cause = printable(last_line[:_MAX_TEXT]) or f"exit status {status}"
            raise Error(f"the process that fetched it failed: {cause}; try again")
        return _parse_answer(os.pread(self._output, os.fstat(self._output).st_size, 0), self._is_list)

    def close(self) -> None:
        if self._process:
            with suppress(PermissionError):
                self._process.kill()
                self._process.wait()
        os.close(self._output)
        os.close(self._errors)
