"""What one of a container's filters is made from. It is kept in the filter, so that a reload need not ask a runtime."""

from __future__ import annotations

import json
from typing import NamedTuple

from ..errors import Error
from ..rules.model import Setting
from . import rules
from .model import Container

_VERSION = 1


class Source(NamedTuple):
    container: Container
    is_machine_closed: bool
    is_outer: bool = False  # See rules.py.

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **self._asdict(), "container": self.container._asdict()})

    @classmethod
    def from_json(cls, text: str) -> Source:
        try:
            fields = json.loads(text)
            if fields["version"] > _VERSION:
                raise Error("a later alfwrapper made this container's filter; it still filters; restart the container")
            return cls(Container.of(fields["container"]), bool(fields["is_machine_closed"]), bool(fields["is_outer"]))
        except (ValueError, TypeError, LookupError):
            raise Error("this filter's note of its container is damaged; restart the container") from None

    def settings(self, in_file: list[Setting] | None) -> list[Setting]:
        """`in_file` are the rules from `protect --container`. Empty if the container needs no filter."""
        inside = rules.inner(self.container, in_file, self.is_machine_closed)
        return rules.outer(self.container, inside) if self.is_outer else inside
