"""Where the files that come with alfwrapper are."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from types import ModuleType

from ..errors import Error

DEBIAN_MODULES = "/usr/lib/python3/dist-packages"
# For the programs that we start for our own work.
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C.UTF-8"}
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def folder(name: str) -> str:
    """Installed, a folder is in the package. In a checkout it is beside it."""
    inside = os.path.join(PACKAGE, name)
    return inside if os.path.isdir(inside) else os.path.join(os.path.dirname(PACKAGE), name)


def python(module: str) -> list[str]:
    """The command that calls main() in one of our modules, whatever the directory holds. Give it ENVIRONMENT."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from alfwrapper.{module} import main; sys.exit(main())"
    return [sys.executable, "-I", "-S", "-c", start, os.path.dirname(PACKAGE)]


def import_optional(module: str, debian_package: str) -> ModuleType:
    """Units run us without site-packages, and a venv hides Debian's, so that folder is searched too."""
    sys.path.append(DEBIAN_MODULES)
    try:
        return import_module(module)
    except ImportError:
        raise Error(f"this needs the Python module {module}; run `apt install {debian_package}`") from None
    finally:
        sys.path.pop()
