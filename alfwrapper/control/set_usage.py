"""Which sets are in use, and so are worth fetching."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ..addresses.sets import store
from ..addresses.sets.definition import NAME
from ..enforce import metadata, running
from ..enforce.running import RunningFilter
from ..errors import Error
from ..files import ini
from ..systemd import units

_RULES_FILES = "/etc/alfwrapper/*.rules"


def filters_with_sets() -> Iterator[tuple[RunningFilter, metadata.Metadata]]:
    """This user's running filters that use a set."""
    for each in running.own():
        try:
            known = metadata.read(each.loaded)
        except Error:
            continue  # `status` reports a filter that cannot be read.
        if known.sets:
            yield each, known


def _text(path: str) -> str:
    with suppress(Error):
        return "\n".join(line for _, line in ini.logical_lines(ini.read_text(path)))
    return ""


def _named_in_files() -> set[str]:
    """The sets in units and rules files. This is a search, not a parse, so that a unit with an error still counts."""
    is_user = os.geteuid() != 0
    folders = {os.path.realpath(folder) for folder in units.folders(is_user)}
    patterns = [
        f"{glob.escape(folder)}/{name}" for folder in folders for name in ("*.service", "*.socket", "*.d/*.conf")
    ]
    texts = [text for pattern in patterns for text in map(_text, glob.glob(pattern)) if "alfwrapper" in text.lower()]
    rules_files = [] if is_user else glob.glob(_RULES_FILES)
    home = os.path.expanduser("~" if is_user else "~root")
    for text in texts:
        rules_files += re.findall(r"""--rules[ =]+["']?([^\s"']+)""", text.replace("%h", home))
    return set(re.findall(rf"(?<![\w.-])@({NAME})", "\n".join([*texts, *map(_text, rules_files)])))


def sets_in_use() -> list[str]:
    """Those of running filters, and those of stopped services, which must not start with an old copy."""
    used = {name for _, known in filters_with_sets() for name in known.sets}
    if others := set(store.stored_names()) - used:
        used |= others & _named_in_files()
    return sorted(used)
