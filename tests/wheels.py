"""Builds and installs alfwrapper with pip."""

import shutil
from pathlib import Path

from lab import PYTHON, ROOT, sh


def copy_source(folder: Path) -> Path:
    source = folder / "source"
    for name in ("alfwrapper", "filters", "units"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    sh(f"cp {ROOT}/setup.py {ROOT}/pyproject.toml {source}")
    return source


def build(folder: Path, from_git: bool = False) -> Path:
    """The source is deleted afterwards, so that nothing can depend on it."""
    source = copy_source(folder)
    if from_git:
        sh(f"cd {source}; git init -q; git add .; git -c user.name=test -c user.email=t@t.invalid commit -qm t")
    origin = f"git+file://{source}" if from_git else source
    sh(f"{PYTHON} -m pip -q wheel --no-index --no-build-isolation -w {folder} {origin}; rm -rf {source}")
    (wheel,) = folder.glob("*.whl")
    return wheel


def pip_in(venv: Path) -> str:
    """The system's pip, run by the venv's Python. Giving each venv a pip of its own takes seconds."""
    return f"{PYTHON} -m pip --python {venv}/bin/python -q"


def install(wheel: Path, venv: Path) -> Path:
    sh(f"{PYTHON} -m venv --without-pip {venv}; {pip_in(venv)} install --no-index {wheel}")
    return venv
