"""The copy of alfwrapper that units run, unless the .deb is what is running.

pip runs nothing when it uninstalls, and a venv or a checkout is simply deleted. So no unit may depend on those.
"""

from __future__ import annotations

import os
import subprocess
import sys

from . import shipped, storage

FOLDER = "/usr/local/lib/alfwrapper"
_LINK = f"{FOLDER}/alfwrapper"
_SYSTEM_PYTHON = "/usr/bin/python3"


def is_needed() -> bool:
    return f"{shipped.DEBIAN_MODULES}/alfwrapper" != shipped.PACKAGE


def interpreter() -> str:
    """Not a venv's link to it. The system's is called by the name that outlasts an upgrade of the distribution."""
    real = os.path.realpath(sys.executable)
    return _SYSTEM_PYTHON if real == os.path.realpath(_SYSTEM_PYTHON) else real


def python(module: str) -> list[str]:
    """As shipped.python(), for a command that is stored in a unit."""
    command = shipped.python(module)
    return [interpreter(), *command[1:-1], FOLDER] if is_needed() else command


def _contents() -> dict[str, bytes]:
    from pathlib import Path

    trees = {"": shipped.PACKAGE, "filters": shipped.folder("filters"), "units": shipped.folder("units")}
    return {
        os.path.join(name, path.relative_to(tree)): path.read_bytes()
        for name, tree in trees.items()
        for path in sorted(Path(tree).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def refresh() -> None:
    """Make it the same as the code that is running. A link is swapped last, so the copy is never half there."""
    if not is_needed() or shipped.PACKAGE == _LINK:
        return
    import shutil
    from hashlib import sha256
    from pathlib import Path

    contents = _contents()
    name = f"copy-{sha256(repr(contents).encode()).hexdigest()[:16]}"
    if os.path.realpath(_LINK) == os.path.realpath(f"{FOLDER}/{name}"):
        return
    for path, data in contents.items():
        storage.write_whole(f"{FOLDER}/{name}/{path}", data, 0o644)
    compile_all = [interpreter(), "-I", "-S", "-m", "compileall", "-q", f"{FOLDER}/{name}"]
    subprocess.run(compile_all, env=shipped.ENVIRONMENT, umask=0o022, stdout=subprocess.DEVNULL)
    draft = Path(FOLDER, "draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(name)
    draft.replace(_LINK)
    for earlier in Path(FOLDER).glob("copy-*"):
        if earlier.name != name:
            shutil.rmtree(earlier)
