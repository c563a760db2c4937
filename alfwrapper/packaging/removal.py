"""As a program, run by the package's prerm: refuses the removal while units depend on alfwrapper.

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
from ..files import ownership, shipped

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
_MAX_UNIT_SIZE = 4 << 20

_USES_ALFWRAPPER = re.compile(
    r"""^[ \t]*(
        \[X-Alfwrapper[] ]
      | Exec\w+[ \t]*=(.*[ \t"';]|.*bin/)?[-+!@:]*alfwrapper(\.cli)?(?![\w./@-])
      | (Requires|Requisite|BindsTo)[ \t]*=(.*[ \t])?alfwrapper[-@]
    )""",
    re.MULTILINE | re.VERBOSE,
)


def _folders() -> Iterator[tuple[str, str]]:
    """Each folder of units, and a note on whose they are."""
    yield from ((folder, "") for folder in _SYSTEM_FOLDERS)
    yield from ((f"{base}/systemd/user", " (all users)") for base in _ALL_USERS_BASES)
    # A directory service may not list its users, so /home is searched too.
    homes = [(user.pw_dir, user.pw_name) for user in pwd.getpwall()]
    for home, name in homes + [(home, os.path.basename(home)) for home in glob.glob("/home/*")]:
        yield from ((os.path.join(home, folder), f" (user {name})") for folder in _HOME_FOLDERS)


def _uses_alfwrapper(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, errors="replace", opener=ownership.opener) as file:
            text = file.read(_MAX_UNIT_SIZE)
    except OSError:
        return False  # Such as a home on NFS that root may not read.
    without_comments = re.sub(r"(?m)^[ \t]*[#;].*\n", "", text)
    return bool(_USES_ALFWRAPPER.search(without_comments.replace("\\\n", " ")))


def _units_in(folder: str) -> Iterator[tuple[str, str]]:
    """Each unit that depends on alfwrapper, and the file that shows it."""

    def matching(*patterns: str) -> list[str]:
        return sorted(path for pattern in patterns for path in glob.glob(f"{glob.escape(folder)}/{pattern}"))

    units = shipped.folder("units")
    own = {os.path.basename(path) for path in glob.glob(f"{units}/**/alfwrapper[-@]*", recursive=True)}
    for path in matching("*.service", "*.socket", "*.d/*.conf"):
        unit = os.path.relpath(path, folder).split("/")[0].removesuffix(".d")
        if re.sub(r"@.*\.", "@.", unit) not in own and _uses_alfwrapper(path):
            yield unit, path
    # Without the package, an enabled block list would be missing after the next boot, and nothing would say so.
    yield from ((os.path.basename(path), path) for path in matching("*.wants/alfwrapper-xdp@*.service"))


def dependent_units() -> list[str]:
    """One line for each unit."""
    found: dict[str, str] = {}
    seen = set()
    for folder, owner in _folders():
        if os.path.realpath(folder) not in seen:
            seen.add(os.path.realpath(folder))
            for unit, path in _units_in(folder):
                found.setdefault(unit + owner, path)
    return [printable(f"{unit}: {path}") for unit, path in found.items()]


def main() -> int:
    units = dependent_units()
    if not units:
        return 0
    print(
        "alfwrapper: not removed, because these units need it and would fail at their next start:",
        *(f"  {unit}" for unit in units),
        "Run `alfwrapper protect --undo --all`, and edit or delete the units that were written by hand.",
        sep="\n",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
