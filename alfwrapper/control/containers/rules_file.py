"""A container's file from `protect`, which an admin may edit.

Its last good copy has the rules as they are written. What they imply differs from one start to the next.
"""

from __future__ import annotations

from ...enforce.stored.copies import Copies
from ...errors import Error, collected_warnings
from ...rules.model import Policy
from ...systemd import kept_files
from ...systemd.origin import KEPT_FILE, Origin
from .. import safety


def exists(target: str) -> bool:
    return kept_files.exists(kept_files.path_of(target))


def _read(target: str) -> Policy:
    with collected_warnings():
        return Origin([(KEPT_FILE, kept_files.path_of(target))], "/").read()


def remember(target: str) -> None:
    if exists(target):
        Copies(target).save(_read(target), with_lists=False)


def require_no_opening(target: str) -> None:
    """A line that was lost while the container was down must not open it."""
    if exists(target) and (last := Copies(target).rules()):
        policy, path = _read(target), kept_files.path_of(target)
        try:
            safety.check_opening(last.outline, last.reading, policy, None, typed=False)
        except Error as error:
            command = f"run `alfwrapper protect --container {target.partition(':')[2]} --rules {path} --force`"
            raise Error(f"{path}: {str(error).replace('use --force', command)}") from None
