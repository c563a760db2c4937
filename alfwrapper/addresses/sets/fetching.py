"""Starts a worker for one source, and reads its answer without trusting it."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from ...errors import Error, printable
from ...files import shipped
from .definition import Source
from .store import State

TIME_LIMIT = 120  # Seconds for one source, parsing included.
_ENVIRONMENT = ("SSL_CERT_FILE", "SSL_CERT_DIR", "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY")
_MAX_TEXT = 600
_MAX_DATE = 2.0**35


class Answer(NamedTuple):
    rows: bytes | None  # A prefix on each line, or None if the server says that nothing changed.
    facts: State


def _memory_file() -> int:
    return os.memfd_create("alfwrapper-update")


def _parse_answer(output: bytes) -> Answer:
    header, _, rows = output.partition(b"\n")
    try:
        fields = json.loads(header[: 1 << 20])
        if "error" in fields:
            raise Error(printable(str(fields["error"])[:_MAX_TEXT]))
        texts = {
            name: printable(fields.get(name, "")[:_MAX_TEXT]) for name in ("etag", "last_modified", "form", "credit")
        }
        date = float(fields.get("data_date", 0))
        if re.fullmatch(rb"[0-9a-f.:/\n]*", rows) and 0 <= date < _MAX_DATE:
            facts = State(0.0, 0.0, "", "", texts["etag"], texts["last_modified"], texts["form"], texts["credit"], date)
            return Answer(None if fields.get("unchanged") else rows, facts)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    raise Error("the process that fetched it gave a malformed answer; try again")


class Fetch:
    """A running worker. `known` holds the validators for a conditional request."""

    def __init__(self, source: Source, known: State) -> None:
        job = {"source": source, "etag": known.etag, "last_modified": known.last_modified, "seconds": TIME_LIMIT}
        self._deadline = time.monotonic() + TIME_LIMIT + 5
        self._output, self._errors = _memory_file(), _memory_file()
        # A URL may hold a token, so the job is not on the command line.
        with open(_memory_file(), "w+") as job_file:
            json.dump(job, job_file)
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
        if time.monotonic() > self._deadline:
            self._process.kill()
        return self._process.poll() is not None

    def answer(self) -> Answer:
        """What the finished worker found. If it failed, this raises Error."""
        status = self._process.returncode
        if status == -signal.SIGALRM or (status and time.monotonic() > self._deadline):
            raise Error(f"it took longer than {TIME_LIMIT} seconds; check the server and the network")
        if status:
            last_line = os.pread(self._errors, 1 << 16, 0).decode(errors="replace").strip().rpartition("\n")[2]
            cause = printable(last_line[:_MAX_TEXT]) or f"exit status {status}"
            raise Error(f"the process that fetched it failed: {cause}; try again")
        return _parse_answer(os.pread(self._output, os.fstat(self._output).st_size, 0))

    def close(self) -> None:
        with suppress(PermissionError):
            self._process.kill()
            self._process.wait()
        os.close(self._output)
        os.close(self._errors)
