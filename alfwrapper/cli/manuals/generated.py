"""The files that are generated when the package is built. As a program: writes them into a folder, for setup.py."""

from __future__ import annotations

import sys
from pathlib import Path

from ...errors import warn

# A wheel carries them here, so that `install` needs neither docutils nor shtab.
_BUILT = Path(__file__).with_name("built")


def _generate() -> dict[str, str]:
    from . import completions, pages

    return {**pages.pages(), "completion.bash": completions.bash(), "completion.zsh": completions.zsh()}


def files() -> dict[str, str]:
    """Content by file name. A checkout generates them now."""
    if _BUILT.is_dir():
        return {path.name: path.read_text("utf-8") for path in sorted(_BUILT.iterdir())}
    try:
        return _generate()
    except ImportError as error:
        warn(f"man pages and completions are left out: {error}; install docutils and shtab, and build again")
        return {}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name, text in _generate().items():
        Path(sys.argv[1], name).write_text(text, "utf-8")
