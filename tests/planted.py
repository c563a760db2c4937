"""Code in every place where a command that root runs with a service's settings might pick it up."""

import subprocess
import sys

from lab import PORT, PYTHON


def assert_ignores_what_is_planted(lab, command, before=()):
    """`command` is an installed alfwrapper."""
    home, version = lab.folder / "planted", "python{}.{}".format(*sys.version_info)
    code = f"import os; os.mkdir('{home}/ran')\n"
    for name in ("path/sitecustomize.py", f".local/lib/{version}/site-packages/a.pth", f"lib/{version}/os.py"):
        lab.write(f"planted/{name}", code)
    for name in ("json.py", "alfwrapper.py"):
        lab.write(name, code)
    for name in ("systemctl", "python3", "env", "readlink"):
        lab.write(f"planted/bin/{name}", f"#!/bin/sh\n/bin/mkdir {home}/ran\n", 0o755)
    settings = {"HOME": home, "PATH": home / "bin", "PYTHONPATH": home / "path"}

    def run(*words, **more):
        env = {name: str(value) for name, value in {**settings, **more}.items()}
        process = lab.popen([*before, *words], env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        return process.communicate(timeout=120)[0]

    run(PYTHON, "-c", "pass")
    (home / "ran").rmdir()  # The control: a Python that is not isolated does run it.
    elsewhere = dict.fromkeys(("PYTHONEXECUTABLE", "__PYVENV_LAUNCHER__"), home / "bin/python3")
    program = ("/usr/bin/printenv", "PYTHONPATH", "PATH")
    said = run(command, "run", "--listen", PORT, "--interface", "lo", "--", *program, PYTHONHOME=home, **elsewhere)
    run(command, "attach", "--unit", "no-such.service")
    assert said.splitlines() == [str(home / "path"), str(home / "bin")]
    assert not (home / "ran").exists()
    for name in ("json.py", "alfwrapper.py"):
        (lab.folder / name).unlink()
