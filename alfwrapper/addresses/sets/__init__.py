"""Named sets of addresses, which rules use as @NAME. Only fetch_missing() touches the network."""

from __future__ import annotations

from .health import TIMER, problems
from .reading import AddressSet, NeverFetched, read_set

__all__ = ["TIMER", "AddressSet", "NeverFetched", "fetch_missing", "problems", "read_set"]


def fetch_missing(name: str) -> None:
    """Fetch those sources of a set that have no stored copy, or raise Error."""
    from . import updating

    updating.fetch_missing(name)
