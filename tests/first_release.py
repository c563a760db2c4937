"""The earlier releases, which the compatibility tests run beside the current code."""

import subprocess

from lab import PYTHON, ROOT, sh

FIRST, SECOND = "801a3c0", "ba5bbba"


def extract(folder, commit=FIRST):
    """Puts a release's tree into a new folder that any user can read. It needs the repository's full history."""
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT, "archive", commit]
    archive = subprocess.run(git, capture_output=True, check=False)
    assert archive.returncode == 0, f"{archive.stderr.decode()}In a shallow clone, run `git fetch --unshallow`."
    folder.mkdir()
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=archive.stdout, check=True)
    sh(f"{PYTHON} -m compileall -q {folder}/alfwrapper; chmod -R a+rX,go-w {folder}")
    return folder
