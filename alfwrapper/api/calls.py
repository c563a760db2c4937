"""What all calls of the Python interface share: how they take values, and how they report."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Union

from ..errors import Error, collected_warnings, printable

Address = Union[str, IPv4Address, IPv6Address, IPv4Network, IPv6Network]
Addresses = Union[Address, Iterable[Address]]
_SINGLE_VALUES = (str, int, float, os.PathLike, IPv4Address, IPv6Address, IPv4Network, IPv6Network)

log = logging.getLogger("alfwrapper")
log.addHandler(logging.NullHandler())


@contextmanager
def quietly() -> Iterator[None]:
    """Warnings go to the logger, and the system's errors become ours."""
    with collected_warnings() as warnings:
        try:
            yield
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise Error(f"{place}{error.strerror or error}; see `alfwrapper doctor`") from error
        finally:
            for warning in warnings:
                log.warning("%s", printable(warning))


def texts(name: str, given: object) -> list[str]:
    """One value or several, as a command line would have them."""
    is_several = isinstance(given, Iterable) and not isinstance(given, (*_SINGLE_VALUES, bytes, Mapping))
    found = []
    for each in given if is_several and isinstance(given, Iterable) else [given]:
        if isinstance(each, bool) or not isinstance(each, _SINGLE_VALUES):
            raise Error(f"{name}: a value of type {type(each).__name__} cannot be used; give text, or a list of texts")
        if isinstance(each, os.PathLike):
            text = os.fsdecode(each)
        else:
            text = f"{each:f}" if isinstance(each, float) else str(each)
        if not text.strip():
            raise Error(f"{name}: a value is empty; remove it")
        found.append(text)
    return found
