import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithManuals(build_py):
    """Also generates the man pages and completions, which `alfwrapper install` copies out of the wheel."""

    def run(self):
        super().run()
        # The generator imports every verb, and most work only on Linux. A laptop that knocks needs none of this.
        if sys.platform == "linux" and find_spec("docutils") and find_spec("shtab"):
            folder = Path(self.build_lib, "alfwrapper/cli/manuals/built")
            generator = [sys.executable, "-B", "-m", "alfwrapper.cli.manuals.generated", folder]
            # pipx sets this variable, which would hide the package in the working directory.
            subprocess.run(generator, check=True, env={**os.environ, "PYTHONSAFEPATH": ""})
        else:
            self.warn("man pages and completions are left out: they need Linux, docutils and shtab")


def data_files(folder):
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file() and path.suffix not in (".py", ".pyc"))
    return [path.relative_to(folder).as_posix() for path in paths]


def command():
    """The script that pip makes for an entry point obeys PYTHONPATH, which on a server a service could set for root."""
    if sys.platform == "linux":
        return {"scripts": [f"alfwrapper/packaging/scripts/{name}" for name in ("alfwrapper", "alfwrapper-python")]}
    return {"entry_points": {"console_scripts": ["alfwrapper = alfwrapper.cli:main"]}}


setup(
    name="alfwrapper",
    version=Path("alfwrapper/__init__.py").read_text("utf-8").split('__version__ = "')[1].split('"')[0],
    description="The firewall that belongs to the application",
    python_requires=">=3.9",
    # BCC comes from the distribution. The package called "bcc" on PyPI is something else.
    install_requires=[],
    packages=[*find_packages(include=["alfwrapper*"]), "alfwrapper.filters", "alfwrapper.units"],
    package_dir={"alfwrapper.filters": "filters", "alfwrapper.units": "units"},
    package_data={
        "alfwrapper": data_files("alfwrapper"),
        "alfwrapper.filters": data_files("filters"),
        "alfwrapper.units": data_files("units"),
    },
    include_package_data=False,
    **command(),
    cmdclass={"build_py": BuildWithManuals},
)
