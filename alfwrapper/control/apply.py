"""The one path for every change to a filter: lock, find, check, load, swap, record."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import Callable

from ..files import locks


class Caution(Enum):
    """Who asks for a change, which decides what it is checked for. See control/safety.py."""

    FORCED = auto()  # With --force, and for going back to earlier rules.
    STARTING = auto()  # A unit or a program starts. No connection of it is open, and a refusal would stop it.
    TYPED = auto()  # The command line itself says what is to hold.
    RELOADED = auto()
    UNATTENDED = auto()  # A set has a new copy.


class Step:
    """One filter's part in a change."""

    is_final = False  # Its swap cannot be taken back, so it comes after the others.

    def entered(self) -> AbstractContextManager[None]:
        """The network namespace in which to call the other methods."""
        return nullcontext()

    def check(self, caution: Caution) -> None:
        """Raise Error if the change is unsafe."""

    def load(self) -> None:
        """Do all that is slow or can fail. No verdict changes yet."""

    def swap(self) -> AbstractContextManager[None]:
        """Put the change in force, and take it back if the block fails."""
        return nullcontext()

    def record(self) -> None:
        """All steps are in force."""


@contextmanager
def _deferring(*signals: int) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def locked(patience: float = 30) -> Iterator[None]:
    """Each user has one lock for all filters. Ctrl-Z must not stop its holder, since every start would wait."""
    with locks.held("filters", "another change to the filters", patience=patience), _deferring(signal.SIGTSTP):
        yield


def apply(find: Callable[[], Iterable[Step]], caution: Caution, patience: float = 30) -> None:
    """Make all of the steps, or raise and make none. `find` passes the filters that it finds through repair().

    locks.held() explains `patience`.
    """
    with locked(patience):
        steps = list(find())
        for step in steps:
            with step.entered():
                step.check(caution)
        for step in steps:
            with step.entered():
                step.load()
        with _deferring(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            with ExitStack() as swapped:
                for step in sorted(steps, key=lambda step: step.is_final):
                    with step.entered():
                        swapped.enter_context(step.swap())
            for step in steps:
                with step.entered():
                    step.record()
