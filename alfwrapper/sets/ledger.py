"""Which version of each set the running filters have, so that a failed or interrupted reload is tried again."""

from __future__ import annotations

from contextlib import suppress

from . import store
from .definition import Definition


def version_of(definition: Definition) -> str:
    """A digest that changes when a stored copy does. It is empty for a set that has none."""
    digests = sorted(store.newest(definition, source).digest() for source in definition.fetched_sources)
    return store.digest_of("".join(digests).encode())[:24] if any(digests) else ""


def _path() -> str:
    return f"{store.own_folder()}/.filters.json"


def _strings(mapping: dict[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in mapping.items()}


class Ledger:
    def __init__(self) -> None:
        self.filters: dict[str, dict[str, str]] = {}  # By program id: the version of each set.
        self.failures: dict[str, str] = {}  # By program id: why the last reload failed.
        self.baseline: dict[str, str] = {}  # The version of each set when the last update began.
        fields = store.read_json(_path())
        with suppress(KeyError, AttributeError):
            self.filters = {key: _strings(versions) for key, versions in fields["filters"].items()}
            self.failures, self.baseline = _strings(fields["failures"]), _strings(fields["baseline"])

    def versions_in(self, key: str, names: list[str]) -> dict[str, str]:
        """A filter that is new here started after the last update began, so it has at least the baseline."""
        known = {**self.baseline, **self.filters.get(key, {})}
        return {name: known.get(name, "") for name in names}

    def failures_of(self, definition: Definition) -> list[str]:
        """Why filters still have an older version of this set."""
        versions = {key: self.filters.get(key, {}).get(definition.name) for key in self.failures}
        return [self.failures[key] for key in versions if versions[key] not in (None, version_of(definition))]

    def save(self) -> None:
        store.write_json(_path(), vars(self), 0o600)
