"""The worker's steps for Country= and ASN=: downloading the IPFire Project's signed database, and searching it."""

from __future__ import annotations

import lzma
import os
import time
from contextlib import suppress
from typing import Any

from ...errors import Error
from ...files import shipped
from ..prefixes import Prefix, parse_prefix
from .definition import SHIPPED_FOLDER, Source
from .sources import DAY

_SYSTEM_KEY = "/var/lib/location/signing-key.pem"  # Where it is installed, the distribution keeps it current.
_MAX_BYTES = 200 << 20
_CURRENT = 7 * DAY


class Library:
    """Making one loads what `nobody` may be unable to read."""

    def __init__(self, downloaded: str) -> None:
        self._location = shipped.import_optional("location", "python3-location")
        self._key = open(_SYSTEM_KEY if os.path.exists(_SYSTEM_KEY) else f"{SHIPPED_FOLDER}/ipfire-location.pem")  # noqa: SIM115
        self._downloaded = downloaded  # The path of our own copy, if there is one.
        self.url = f"https://location.ipfire.org/databases/{self._location.DATABASE_VERSION_LATEST}/location.db.xz"

    def _open(self, path: str) -> Any:
        with suppress(OSError, ValueError, RuntimeError):
            return self._location.Database(path)
        return None

    def _made(self, path: str) -> float:
        return float(database.created_at) if (database := self._open(path)) else 0.0

    def system_is_current(self) -> bool:
        """As it is where `location update` runs regularly."""
        return time.time() - self._made(self._location.DATABASE_PATH) < _CURRENT

    def verified(self, packed: bytes) -> bytes:
        unpacker = lzma.LZMADecompressor()
        with suppress(lzma.LZMAError):
            data = unpacker.decompress(packed, _MAX_BYTES)
        if not unpacker.eof:
            raise Error(f"it is damaged, or larger than {_MAX_BYTES >> 20} MiB unpacked; try again later")
        with open(os.memfd_create("location"), "wb") as file:
            file.write(data)
            file.flush()
            database = self._open(f"/proc/self/fd/{file.fileno()}")
        if not (database and database.verify(self._key)):
            raise Error("it does not have the IPFire Project's signature; try again later")
        if database.created_at < self._made(self._downloaded):
            raise Error("it is older than the one downloaded before; try again later")
        return data

    def search(self, source: Source) -> tuple[dict[str, object], list[Prefix]]:
        """In the newer of our own database and the system's."""
        database = self._open(max(self._downloaded, self._location.DATABASE_PATH, key=self._made))
        if database is None:
            raise Error("there is no location database; without a network, install libloc-database")
        query: dict[str, object] = {"asns": [int(source.value)]} if source.key == "ASN" else {}
        if source.key == "Country":
            known = None
            with suppress(ValueError):
                known = database.get_country(source.value)
            if known is None:
                raise Error("no such country; use its two-letter ISO 3166 code")
            query = {"country_codes": [source.value]}
        # Without `flatten`, a network would include the parts of it that belong to another country or AS.
        networks = database.search_networks(flatten=True, **query)
        facts = {"credit": f"{database.vendor} ({database.license})", "data_date": float(database.created_at)}
        return facts, [parse_prefix(str(network))[0] for network in networks]
