"""The targets of `protect` whose rules are in a file under /etc/alfwrapper, and not in a unit."""

from __future__ import annotations

from ...errors import Error
from ...rules.model import Setting
from ...systemd import kept_files, unit_syntax
from . import target_names
from .base import Protected


class ProtectedFile(Protected):
    """activate() gets the file's text under its path, or None once the file is gone."""

    def __init__(self, name: str) -> None:
        super().__init__(name, [kept_files.path_of(name)])

    def new_file(self) -> tuple[str, list[Setting]]:
        """The file's new text, and its settings."""
        typed = target_names.as_typed(self.name)
        header = (
            f"# Written by `alfwrapper protect {typed}`. You may edit it, and then run `alfwrapper reload --all`.\n"
        )
        rules = self.rule_sections() or f"\n[{unit_syntax.SECTION}]\n"
        text = f"{header}# Format {kept_files.FORMAT}\n{rules}"
        return text, kept_files.settings_in(text, self.paths[0])

    def load_files(self) -> None:
        pass

    def cause_of(self, error: Error | OSError, since: float) -> str:
        return str(error)

    def undo(self) -> None:
        if not self.has_files:
            raise Error(f"{self.paths[0]} does not exist, so there is nothing to undo")
        super().undo()
