"""What Docker last said of each container. While Docker itself starts, it starts containers and answers nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress

from ...containers.model import Container
from ...errors import warn
from ...files import storage

_VERSION = 1


def _path(identifier: str = "") -> str:
    return storage.state_path(f"containers/{identifier}")


def read(identifier: str) -> Container | None:
    with suppress(ValueError, TypeError):
        return Container.of(json.loads(storage.read_record(_path(identifier), _VERSION)[1]))
    return None


def write(container: Container) -> None:
    try:
        if read(container.id) != container:
            storage.write_record(_path(container.id), _VERSION, {}, json.dumps(container._asdict()).encode())
    except OSError as error:
        warn(f"{container.name} will be cut off for a moment when Docker next starts: {_path()}: {error.strerror}")


def keep_only(existing: Callable[[], Collection[str]]) -> None:
    with suppress(OSError):
        stored = {name for name in os.listdir(_path()) if not name.startswith(".")}
        for name in stored.difference(existing()):
            os.unlink(_path(name))
