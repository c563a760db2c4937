"""A Debian guest under QEMU, with real systemd and the working tree's package installed."""

import base64
import contextlib
import itertools
import json
import os
import socket
import subprocess
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from guest_image import HERE, GuestError, cache_folder, cached_image, emulator, require, run_on_host

TREE = HERE.parents[1]
CACHE = "/var/cache/alfwrapper"
BOOT_TIMEOUT = 300
# Attaching a program to a cgroup makes the kernel patch its own code. With a second processor, QEMU now and then
# runs the half-patched instruction that it translated meanwhile, and the guest panics.
HARDWARE = ("-cpu", "qemu64,+rdrand", "-smp", "1", "-m", "2G")
# How much longer than a script's own limit the agent may take to answer.
REPLY_MARGIN = 30
# With randomised addresses, QEMU translates the same libraries again for every process.
# Retpolines and page clearing are slow to emulate too. mitigations=off would relax the verifier, so it is not used.
# If the kernel doubted the TSC, it would take a clock that is much slower to emulate.
# The last line turns off checks that the tests do not use. Of the security modules, only Yama has any rules here.
KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet no_timer_check panic=-1 "
    "norandmaps spectre_v2=off pti=off init_on_alloc=0 tsc=reliable "
    "lsm=yama audit=0 psi=0 hardened_usercopy=off randomize_kstack_offset=0 cryptomgr.notests nowatchdog"
)


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Disk:
    """The file has no name, so nothing is left behind however the tests end."""

    release: int
    file: IO[bytes] = field(default_factory=lambda: tempfile.TemporaryFile(dir=cache_folder()))  # noqa: SIM115

    @property
    def path(self):
        return f"/proc/{os.getpid()}/fd/{self.file.fileno()}"


def build_package(directory, tree=TREE):
    """Build the tree's .deb in a directory of its own, and return its path."""
    require("dpkg-buildpackage", "dpkg-dev")
    run_on_host(tree / "debian/build", directory)
    (package,) = Path(directory).glob("*.deb")
    return package


def make_disk(release, package, natively=""):
    """This Debian release with the package installed. The script `natively` prepares it, at this machine's speed."""
    require("mke2fs", "e2fsprogs")
    disk = Disk(release)
    run_on_host("unshare", "--mount", HERE / "make-disk", cached_image(release) / "root", package, disk.path, natively)
    return disk


@contextlib.contextmanager
def booted(disk, options=()):
    """Yield a fresh Guest on a copy of the disk. `options` are more of QEMU's."""
    require("setpriv", "util-linux")
    copy = Disk(disk.release)
    with copy.file, tempfile.TemporaryFile() as console:
        run_on_host("cp", disk.path, copy.path)
        guest = Guest(disk.release, cached_image(disk.release) / "vmlinuz", copy.file, console, options)
        try:
            guest.power_on()
            yield guest
        finally:
            guest.power_off()


def _qemu_command(kernel, options, disk_descriptor, agent_descriptor):
    return [
        *("setpriv", "--pdeathsig", "KILL"),
        *(emulator(), "-accel", "tcg", "-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"),
        *HARDWARE,
        *options,
        *("-kernel", kernel, "-append", KERNEL_ARGUMENTS, "-serial", "stdio"),
        *("-drive", f"file=/proc/self/fd/{disk_descriptor},format=raw,if=none,id=disk,cache=unsafe"),
        *("-device", "nvme,drive=disk,serial=root"),
        *("-chardev", f"socket,id=agent,fd={agent_descriptor}"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent,nr=1"),
    ]


class Guest:
    """A guest and its QEMU process. It takes one call at a time."""

    def __init__(self, release, kernel, disk, console, options):
        self.release = release
        self._kernel = kernel
        self._disk = disk
        self._console = console
        self._options = options
        self._qemu = None
        self._channel = None
        self._received = bytearray()
        self._ids = itertools.count()

    def power_on(self):
        """Boot, and wait until start-up has finished. QEMU dies with the calling thread."""
        self._received.clear()
        self._channel, theirs = socket.socketpair()
        with theirs:
            descriptors = (self._disk.fileno(), theirs.fileno())
            self._qemu = subprocess.Popen(
                _qemu_command(self._kernel, self._options, *descriptors),
                stdin=subprocess.DEVNULL,
                stdout=self._console,
                stderr=self._console,
                pass_fds=descriptors,
            )
        self._receive("ready", BOOT_TIMEOUT)
        # A test may boot with a unit that is meant to fail, so "degraded" will do.
        self.run("systemctl is-system-running --wait", check=False, timeout=BOOT_TIMEOUT)

    def power_off(self):
        if self._qemu is not None:
            self._qemu.kill()
            self._qemu.wait()
            self._channel.close()

    def run(self, script, check=True, timeout=600):
        """Run a script with `bash -e` as root. Background children live on, unless it times out."""
        script = textwrap.dedent(script)
        reply = self._call("run", timeout + REPLY_MARGIN, script=script, timeout=timeout)
        result = Result(reply["returncode"], reply["stdout"], reply["stderr"])
        if result.returncode is None:
            raise self._script_error(f"did not end within {timeout} s", script, result)
        if check and result.returncode != 0:
            raise self._script_error(f"exited with {result.returncode}", script, result)
        return result

    def put(self, path, content, mode=0o644):
        """Write text or bytes to a file, and make its missing parents."""
        data = content.encode() if isinstance(content, str) else content
        self._call("put", 120, path=str(path), content=base64.b64encode(data).decode(), mode=mode)

    def reboot(self):
        """Shut down cleanly, boot from the same disk, and wait until start-up has finished."""
        # The shutdown can end the agent before it replies.
        self._send("run", script="systemctl reboot", timeout=BOOT_TIMEOUT)
        try:
            self._qemu.wait(BOOT_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise self._machine_error("the shutdown did not finish") from None
        # A new QEMU boots several times faster than one that was reset.
        self.power_off()
        self.power_on()

    def journal(self, lines=40):
        """Return the tail of this boot's journal."""
        script = f"journalctl --sync; journalctl --boot --no-hostname --output=short-monotonic --lines={lines}"
        return self._call("run", 30 + REPLY_MARGIN, script=script, timeout=30)["stdout"]

    def _call(self, verb, patience, **arguments):
        reply = self._receive(self._send(verb, **arguments), patience)
        if "error" in reply:
            raise GuestError(f"debian{self.release}: {verb}: {reply['error']}")
        return reply

    def _send(self, verb, **arguments):
        request = {"id": next(self._ids), "verb": verb, "arguments": arguments}
        self._channel.settimeout(120)
        try:
            self._channel.sendall(json.dumps(request).encode() + b"\n")
        except OSError as error:
            raise self._machine_error(f"cannot reach the agent: {error}") from None
        return request["id"]

    def _receive(self, wanted, patience):
        deadline = time.monotonic() + patience
        while True:
            line = self._read_line(deadline)
            if not line:
                continue
            message = json.loads(line)
            if message["id"] == wanted:
                return message
            if message["id"] == "ready":
                raise self._machine_error("the agent restarted during a command")

    def _read_line(self, deadline):
        while (end := self._received.find(b"\n")) < 0:
            self._channel.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self._channel.recv(1 << 20)
            except OSError as error:
                raise self._machine_error(f"no answer from the agent: {error}") from None
            if not data:
                raise self._machine_error("QEMU ended")
            self._received += data
        line = self._received[:end]
        del self._received[: end + 1]
        return line

    def _script_error(self, what, script, result):
        parts = {"script": script, "stdout": result.stdout, "stderr": result.stderr, "journal": self.journal()}
        details = "".join(f"\n--- {name}\n{text.strip()[-8000:]}" for name, text in parts.items() if text.strip())
        return GuestError(f"debian{self.release}: the script {what}{details}")

    def _machine_error(self, what):
        self._console.seek(0)
        console = self._console.read().decode(errors="replace")
        return GuestError(f"debian{self.release}: {what}\n--- console\n{console[-4000:]}")
