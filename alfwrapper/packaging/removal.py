"""Refuses a removal while units depend on alfwrapper. The package's prerm runs it as a program.

It reads the unit files itself, because systemd may not be running, and most users' managers are not.
"""

from __future__ import annotations

import glob
import os
import pwd
import re
import sys
from collections.abc import Iterator

from ..errors import printable
from ..files import shipped
from ..systemd import kept_files, machine_unit, names, search

# Generated and transient units are left out: they are gone after a reboot.
_SYSTEM_FOLDERS = (
    *(
        f"{base}/systemd/{kind}"
        for base in ("/etc", "/run")
        for kind in ("system", "system.control", "system.attached")
    ),
    *(f"{base}/systemd/system" for base in ("/usr/local/lib", "/usr/lib", "/lib")),
)
_ALL_USERS_BASES = ("/etc", "/etc/xdg", "/run", "/usr/local/lib", "/usr/local/share", "/usr/lib", "/usr/share")
_HOME_FOLDERS = (".config/systemd/user", ".config/systemd/user.control", ".local/share/systemd/user")

_USES_ALFWRAPPER = re.compile(
    r"""^[ \t]*(
        \[X-Alfwrapper[] ]
      | Exec\w+[ \t]*=(.*[ \t"';]|.*bin/)?[-+!@:]*alfwrapper(\.cli)?(?![\w./@-])
      | (Requires|Requisite|BindsTo)[ \t]*=(.*[ \t])?alfwrapper[-@]
    )""",
    re.MULTILINE | re.VERBOSE,
)


def folders() -> Iterator[tuple[str, str]]:
    """Each folder of units, and a note on whose they are."""
    yield from ((folder, "") for folder in _SYSTEM_FOLDERS)
    yield from ((f"{base}/systemd/user", " (all users)") for base in _ALL_USERS_BASES)
    # A directory service may not list its users, so /home is searched too.
    homes = [(user.pw_dir, user.pw_name) for user in pwd.getpwall()]
    for home, name in homes + [(home, os.path.basename(home)) for home in glob.glob("/home/*")]:
        yield from ((os.path.join(home, folder), f" (user {name})") for folder in _HOME_FOLDERS)


def dependent_units() -> list[str]:
    """One line for each unit."""
    ours = {
        os.path.basename(path) for path in glob.glob(f"{shipped.folder('units')}/**/alfwrapper[-@]*", recursive=True)
    }
    found: dict[str, str] = {}
    for folder, owner in {os.path.realpath(pair[0]): pair for pair in reversed(list(folders()))}.values():
        for unit, path, text in search.files_in([folder]):
            if names.template(unit) not in ours and _USES_ALFWRAPPER.search(text):
                found.setdefault(unit + owner, path)
        # Without the package, an enabled block list would be missing after the next boot, and nothing would say so.
        for path in glob.glob(f"{glob.escape(folder)}/*.wants/alfwrapper-xdp@*.service"):
            found.setdefault(os.path.basename(path) + owner, path)
    if machine_unit.is_enabled() or "machine" in kept_files.targets():
        found[machine_unit.NAME] = kept_files.MACHINE_FILE
    return [printable(f"{unit}: {path}") for unit, path in sorted(found.items())]


def is_refused() -> bool:
    """Says why, if it is."""
    if units := dependent_units():
        print(
            "alfwrapper: not removed, because these units need it and would fail at their next start:",
            *(f"  {unit}" for unit in units),
            "Run `alfwrapper protect --undo --all`, which opens their ports to everyone,"
            " and edit or delete the units that were written by hand.",
            sep="\n",
            file=sys.stderr,
        )
    return bool(units)


if __name__ == "__main__":
    sys.exit(is_refused())
