"""Runs inside the guest: reads one JSON request per line from a virtio port, and answers each with one line."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "USER": "root",
    "LOGNAME": "root",
    "LANG": "C.UTF-8",
}


def run(script, timeout):
    # Output goes to files, because a background child would hold a pipe open.
    with tempfile.TemporaryDirectory(dir="/run") as directory:
        source, stdout, stderr = (Path(directory, name) for name in ("script", "stdout", "stderr"))
        source.write_text(script)
        with stdout.open("ab") as out, stderr.open("ab") as err:
            shell = subprocess.Popen(
                ["bash", "-e", source],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd="/root",
                env=ENVIRONMENT,
                start_new_session=True,
            )
        try:
            returncode = shell.wait(timeout)
        except subprocess.TimeoutExpired:
            returncode = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
        return {
            "returncode": returncode,
            "stdout": stdout.read_bytes().decode(errors="replace"),
            "stderr": stderr.read_bytes().decode(errors="replace"),
        }


def put(path, content, mode):
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(base64.b64decode(content))
    target.chmod(mode)
    return {}


def main():
    verbs = {"run": run, "put": put}
    (device,) = Path("/dev").glob("vport*p1")
    port = os.open(device, os.O_RDWR)
    with open(port, "rb") as requests, open(port, "wb", closefd=False) as replies:

        def send(message):
            replies.write(b"\n" + json.dumps(message).encode() + b"\n")
            replies.flush()

        send({"id": "ready"})
        for line in requests:
            request = json.loads(line)
            try:
                reply = verbs[request["verb"]](**request["arguments"])
            except OSError as error:
                reply = {"error": str(error)}
            send({"id": request["id"], **reply})


if __name__ == "__main__":
    main()
