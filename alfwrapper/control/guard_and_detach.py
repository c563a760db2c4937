"""The steps that put a guard on a cgroup, and that take a filter off."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Callable

from ..bpf.kernel_filter import KernelFilter
from ..enforce import openings
from ..enforce.targets import cgroup
from ..enforce.targets.base import RunningFilter, Site
from ..errors import CompileError, Error, warn
from ..kernel import sockets
from .apply import Caution, Step, apply


class Guard(Step):
    """Keeps a program from binding the ports of its filtered sockets again. See enforce/targets/cgroup.py."""

    is_final = True  # It follows the sockets' own filter.

    def __init__(
        self,
        listeners: list[socket.socket],
        path: Callable[[], str],
        failure: str,
        site: Site | None = None,
        addresses: Sequence[sockets.Endpoint] = (),
        enter: Callable[[], None] = lambda: None,
        is_optional: bool = False,
    ) -> None:
        """`failure` starts the warning if no guard can be had. Without one, that is an error unless it `is_optional`.

        `site` may have a new filter for the sockets. `addresses` are for sockets that are not bound yet.
        """
        self._listeners, self._path, self._failure, self._site, self._enter = listeners, path, failure, site, enter
        self._ports = dict(zip(map(sockets.cookie, listeners), addresses or map(sockets.endpoint, listeners)))
        self.guarded: set[int] = set()  # The ids of the filters.
        self._is_optional, self.is_on = is_optional or bool(failure), False

    def _are_all_behind(self, filters: list[KernelFilter]) -> bool:
        return self._ports.keys() <= {cookie for loaded in filters for cookie in loaded.label.cookies}

    def _attach(self) -> None:
        path, filters = self._path(), [self._site.loaded] if self._site and self._site.loaded else []
        if not self._are_all_behind(filters):
            from ..enforce.targets import adoption

            filters = [each.loaded for each in adoption.filters_on(self._listeners)]
        if not self._are_all_behind(filters):
            raise Error("the filter is out of this user's reach; run this as root")
        for loaded in filters:
            if not any(each.is_whole and path.startswith(f"{each.path}/") for each in loaded.attachments):
                cgroup.guard(loaded, path, (self._ports[c].slot for c in loaded.label.cookies if c in self._ports))
            self.guarded.add(loaded.id)
        self._enter()
        self.is_on = True

    @contextmanager
    def swap(self) -> Iterator[None]:
        try:
            self._attach()
        except (Error, OSError) as error:
            if not self._is_optional or isinstance(error, CompileError):
                raise
            if self._failure:
                cause = str(error).partition(";")[0] if isinstance(error, Error) else os.strerror(error.errno or 0)
                warn(f"{self._failure} by itself, that socket will have no filter: {cause}")
        yield


class Detach(Step):
    is_final = True

    def __init__(self, found: RunningFilter) -> None:
        self._found = found

    def check(self, caution: Caution) -> None:
        if caution is Caution.TYPED:
            from . import logins

            logins.check_opening_kept(self._found.loaded, 0)

    @contextmanager
    def swap(self) -> Iterator[None]:
        openings.withdraw(self._found.loaded)
        self._found.target.detach(self._found.loaded)
        yield


def detach(find: Callable[[], Iterable[RunningFilter]], caution: Caution = Caution.FORCED) -> list[RunningFilter]:
    """`find` is called under the lock. Returns what it found."""
    found: list[RunningFilter] = []

    def steps() -> Iterator[Step]:
        found.extend(find())
        return map(Detach, found)

    apply(steps, caution)
    return found
