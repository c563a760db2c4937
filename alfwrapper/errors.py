"""Errors, warnings and notices for the user."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class Error(Exception):
    """A failure with a message for people: the place, the cause, then the fix."""


class CompileError(Error):
    """The only failure whose message may take several lines."""


class NeedsRestart(Error):
    """A socket is locked with code that cannot enforce the new rules."""


def printable(text: str) -> str:
    """Escape what a terminal would act on, so that foreign text stays one plain line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    if _collected.get() is None:
        print(f"alfwrapper: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    if (warnings := _collected.get()) is None:
        say(f"warning: {text}")
    else:
        warnings.append(text)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Inside the block this thread prints nothing. Warnings go to the list, and notices are dropped."""
    warnings: list[str] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)
