"""What the user is told when something is wrong."""

from __future__ import annotations

import sys


class Error(Exception):
    """A failure with a message for people: where, the cause, then the fix."""


def printable(text: str) -> str:
    """Escape what a terminal would act on, so that foreign text stays one plain line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class CompileError(Error):
    """The one failure that may take a few lines."""


def say(text: str) -> None:
    print(f"alfwrapper: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")
