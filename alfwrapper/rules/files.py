"""How the files that rules name are read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..knock.keys import Key
    from ..lists import AddressList


class FileReader:
    """Reads each file as it is now, and fails if it is broken."""

    def __init__(self) -> None:
        self.stamps: dict[str, Any] = {}  # By path: what tells later whether the file has changed.
        self.problems: list[str] = []  # What a more forgiving reader has put up with.

    def read_list(self, path: str, limit: int, **how: Any) -> AddressList:
        from ..lists import read_list

        return read_list(path, limit, **how)

    def read_key(self, path: str) -> Key | None:
        """None leaves the key out. The port stays closed to those who have not knocked."""
        from ..knock import keys

        return keys.read(path)
