"""Where the files that come with alfwrapper are."""

from __future__ import annotations

import os
import sys

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def folder(name: str) -> str:
    """Installed, a folder is in the package. In a checkout it is beside it."""
    inside = os.path.join(PACKAGE, name)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), name)


def python(module: str) -> list[str]:
    """The command that calls main() in one of our modules, whatever the environment and directory hold."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from alfwrapper.{module} import main; sys.exit(main())"
    return [sys.executable, "-I", "-S", "-c", start, os.path.dirname(PACKAGE)]
