"""The result of attach()."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..addresses import values
from ..addresses.prefixes import parse_prefixes
from ..bpf import backends
from ..bpf.kernel_filter import KernelFilter
from ..bpf.loader import Loader
from ..control import entries
from ..enforce.keeper import record
from ..enforce.metadata import Metadata
from ..enforce.targets.base import RunningFilter, Survey
from ..enforce.targets.socket_filter import SocketTarget
from ..errors import Error, warn
from ..report import status
from ..report.problems import Checker
from ..rules.model import ALLOW, DENY, NOT_LISTED
from .calls import Addresses, quietly, texts
from .late_keeper import LateKeeper


def _nanoseconds(seconds: float | None) -> int | None:
    if seconds is None:
        return None
    try:
        return values.duration(" ".join(texts("seconds", [seconds])))
    except ValueError:
        raise Error(f"seconds={seconds!r}: give a number from 0.001 up to 100 years, or None for no limit") from None


class _Checker(Checker):
    def _unfiltered_sockets(self, running: RunningFilter, known: Metadata) -> Iterator[str]:
        """A process that cannot see other filters cannot tell which of its other sockets have one."""
        if backends.for_finding():
            yield from super()._unfiltered_sockets(running, known)


class Firewall:
    """A socket's filter. Only attach() creates one, and any thread may use it. The rules stay when it is gone."""

    def __init__(self, loaded: KernelFilter | None, keeper: LateKeeper | None = None) -> None:
        self._loaded, self._keeper = loaded, keeper

    def _running(self, targets: bool) -> RunningFilter:
        """The maps stay open, so this also works before the socket listens and after privileges are dropped."""
        if (loaded := self._loaded) is None:
            raise Error(f"without privilege the rules are fixed, and nothing is counted; {backends.ENABLE_BROKER}")
        backend = backends.for_finding()
        if backend and targets:  # A reload may have replaced the table.
            with suppress(Error):
                loaded = backend.again(loaded) or loaded
        found = SocketTarget.find(loaded, Survey()) if targets else []
        return RunningFilter(backend or Loader(loaded.owner), loaded, found or [SocketTarget([])])

    def _change(
        self, addresses: Addresses, listing: int, seconds: float | None = None, keep: bool | None = None
    ) -> None:
        with quietly():
            prefixes = []
            for text in texts("address", addresses):
                try:
                    prefixes += parse_prefixes(text, warn)
                except ValueError as error:
                    raise Error(f"{text[:200]!r}: {error}") from None
            duration, target = _nanoseconds(seconds), self._running(targets=False)
            outcome = entries.change_entries([target], prefixes, listing, duration, keep=keep, force=True)
            for warning in outcome.warnings:
                warn(warning)

    def allow(self, addresses: Addresses, *, seconds: float | None = None, keep: bool = False) -> None:
        """Let addresses or prefixes in, for so many seconds. Without `keep`, that ends when the socket is closed."""
        self._change(addresses, ALLOW, seconds, keep)

    def deny(self, addresses: Addresses, *, seconds: float | None = None, keep: bool = True) -> None:
        """Keep addresses or prefixes out, for so many seconds or until forget(). With `keep`, also after a restart.

        Open TCP connections continue, so close those yourself.
        """
        self._change(addresses, DENY, seconds, None if keep else False)

    def forget(self, addresses: Addresses) -> None:
        """Remove what allow(), deny() or a knock added for these addresses or prefixes."""
        self._change(addresses, NOT_LISTED)

    def status(self) -> dict[str, Any]:
        """This filter's object in `alfwrapper status --json`."""
        with quietly():
            if self._keeper:
                self._keeper.wait()
            found = status.of(self._running(targets=True), _Checker())
        if self._keeper and self._keeper.is_waiting:
            found["problems"] = [problem for problem in found["problems"] if problem != record.GONE]
        if self._keeper and self._keeper.failure and not found["keeper_pid"]:
            found["problems"].append(self._keeper.failure)
        return found
