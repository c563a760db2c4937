"""A private network namespace with real services in it. Nothing is sent outside it."""

import contextlib
import ctypes
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import ClassVar

from alfwrapper.bpf import layouts
from alfwrapper.enforce import metadata, running
from alfwrapper.errors import Error
from alfwrapper.kernel import cgroups

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "/usr/bin/python3"
PORT = 4242
NOBODY = 65534
_NEW_NET, _NEW_MOUNTS = 0x40000000, 0x20000
_NOT_DROPS = ("passed", "unparsed", *layouts.OUTGOING)
_KERNEL_DROPS = ("TCPMD5NotFound", "InErrors")
_libc = ctypes.CDLL(None, use_errno=True)


def _call(result):
    if result:
        raise OSError(ctypes.get_errno(), "the tests need root, to make namespaces")


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), check=True, text=True)


@contextlib.contextmanager
def private_files():
    """Hides the machine's own state, and gives a copy of the product that any user can read."""
    _call(_libc.unshare(_NEW_MOUNTS))
    sh("mount --make-rprivate /")
    for folder in ("/run", "/var/cache/alfwrapper", "/var/lib/alfwrapper"):
        sh(f"mkdir -p {folder}; mount -t tmpfs -o mode=755 tmpfs {folder}")
    copy = Path("/run/product")
    for name in ("alfwrapper", "filters", "units", "examples"):
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "tests/echo_service.py", copy)
    sh(f"{PYTHON} -m compileall -q {copy}/alfwrapper; chmod -R a+rX,go-w {copy}")
    yield copy


class Namespace:
    open: ClassVar = []  # Those of the test that is running.

    def __init__(self):
        with self._returning():
            _call(_libc.unshare(_NEW_NET))
            self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
            sh("ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")

    @staticmethod
    @contextlib.contextmanager
    def _returning():
        with open("/proc/thread-self/ns/net") as home:
            try:
                yield
            finally:
                _call(_libc.setns(home.fileno(), _NEW_NET))

    @contextlib.contextmanager
    def entered(self):
        with self._returning():
            _call(_libc.setns(self.fd, _NEW_NET))
            yield


def eventually(condition, timeout=15):
    deadline, pause = time.monotonic() + timeout, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause := min(2 * pause, 0.02))
    return result


def client(source, udp=False, source_port=0):
    sock = socket.socket(
        socket.AF_INET6 if ":" in source else socket.AF_INET, socket.SOCK_DGRAM if udp else socket.SOCK_STREAM
    )
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((source, source_port))
    return sock


def loopback(source):
    return "::1" if ":" in source else "127.0.0.1"


def connect(source, port=PORT, to=None, wait=5):
    sock = client(source)
    sock.settimeout(wait)
    try:
        sock.connect((to or loopback(source), port))
    except OSError:
        sock.close()
        raise
    sock.settimeout(5)
    return sock


def echoes(sock):
    sock.send(b"ping")
    return sock.recv(100) == b"ping"


def served(source, port=PORT, udp=False, to=None, wait=5):
    """False only for silence. A refusal is an error, so that a dead service cannot pass for a drop."""
    try:
        if not udp:
            with connect(source, port, to, wait) as sock:
                return echoes(sock)
        with client(source, udp=True) as sock:
            sock.settimeout(wait)
            sock.connect((to or loopback(source), port))
            return echoes(sock)
    except socket.timeout:
        return False


def _drop_counters():
    """The counters of the filters in this test's namespaces, and whether any of them counts what it lets through."""
    counters, is_dry_run = [], False
    for namespace in Namespace.open:
        with namespace.entered():
            for each in running.every():
                counters.append(each.loaded["counters"])
                with contextlib.suppress(Error):
                    is_dry_run |= metadata.read(each.loaded).dry_run
    return counters, is_dry_run


def _counted_by_filters(counters):
    keys = [n.to_bytes(4, "little") for n, reason in enumerate(layouts.REASONS) if reason not in _NOT_DROPS]
    return sum(sum(memoryview(each.get(key) or b"").cast("Q")) for each in counters for key in keys)


def _counted_by_the_kernel():
    """Filters without privilege have no counters of their own."""
    total = 0
    for name in ("netstat", "snmp"):
        rows = [line.split() for line in Path(f"/proc/thread-self/net/{name}").read_text().splitlines()]
        pairs = (pair for names, numbers in zip(rows[::2], rows[1::2]) for pair in zip(names, numbers))
        total += sum(int(number) for name, number in pairs if name in _KERNEL_DROPS)
    return total + int(Path("/proc/thread-self/net/snmp6").read_text().partition("Udp6InErrors")[2].split()[0])


def dropped(source, port=PORT, udp=False, to=None):
    """True once a counter shows the drop, and False if the client is served. Silence alone is an error."""
    counters, is_dry_run = _drop_counters()
    before, deadline = _counted_by_filters(counters) + _counted_by_the_kernel(), time.monotonic() + 10
    with client(source, udp) as sock:
        sock.setblocking(False)
        sock.connect_ex((to or loopback(source), port))
        if udp:
            sock.send(b"ping")
        # Another client's packet may be what was counted, so an answer gets a moment even then.
        while not any(select.select(*([[sock], []] if udp else [[], [sock]]), [], 0.1 if is_dry_run else 0.02)):
            if _counted_by_filters(counters) + _counted_by_the_kernel() > before:
                return True
            assert time.monotonic() < deadline, f"{source} gets no answer, but nothing counted a drop"
        sock.settimeout(5)
        assert sock.recv(100) == b"ping" if udp else echoes(sock)
    return False


def tap(source, port=PORT, udp=False, source_port=0, data=b"\0"):
    """One SYN or one datagram."""
    with client(source, udp, source_port) as sock:
        sock.setblocking(False)
        if udp:
            sock.sendto(data, (loopback(source), port))
        else:
            sock.connect_ex((loopback(source), port))


def as_user(uid, *capabilities):
    kept = ",".join(f"+{name}" for name in capabilities) or "-all"
    return [
        "setpriv",
        f"--reuid={uid}",
        f"--regid={uid}",
        "--clear-groups",
        f"--inh-caps={kept}",
        f"--ambient-caps={kept}",
    ]


def inside(cgroup):
    """A command prefix that moves into a cgroup."""
    return ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', cgroup]


def _remove_cgroup(path):
    if path.exists():
        (path / "cgroup.kill").write_text("1")
        eventually(lambda: cgroups.remove(str(path)) or not path.exists())


def passing(sockets):
    """A command prefix and Popen arguments that pass sockets as systemd does."""
    fds = [sock.fileno() for sock in sockets]
    script = (
        f"import fcntl, os, sys; copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 500) for fd in {fds}]\n"
        "for place, fd in enumerate(copies, 3): os.dup2(fd, place)\n"
        "os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(copies)))\n"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    return [PYTHON, "-IS", "-c", script], fds


def environment(product):
    return {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "PYTHONPATH": str(product), "HOME": "/nonexistent"}


class Service:
    def __init__(self, process, log, errors):
        self.process, self._log, self._errors = process, log, errors

    def seen(self):
        return [
            (peer, bytes.fromhex(data)) for peer, data in (row.split(" ") for row in self._log.read_text().splitlines())
        ]

    def peers(self):
        return {peer for peer, _ in self.seen()}

    def said(self):
        return self._errors.read_text()

    def stop(self):
        self.process.kill()
        self.process.wait()


class Lab(contextlib.ExitStack):
    """All of 127.0.0.0/8 and 2001:db8::/32 can be used as sources."""

    def __init__(self, product):
        super().__init__()
        self.product = product
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/run")))
        self.folder.chmod(0o755)
        self.enter_context(self.namespace().entered())
        sh("ip -6 route add local 2001:db8::/32 dev lo; echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind")
        # Only where the setting is the namespace's own. Older kernels have no such file here.
        with contextlib.suppress(FileNotFoundError):
            Path("/proc/sys/net/core/optmem_max").write_text("20480")
        (self.folder / "state").mkdir()
        (self.folder / "state").chmod(0o1777)
        self.environment = environment(product)
        self._logs = 0

    def namespace(self):
        made = Namespace()
        self.callback(os.close, made.fd)
        Namespace.open.append(made)
        self.callback(Namespace.open.remove, made)
        return made

    def cgroup(self, owner=0):
        """A new leaf under the cgroup v2 mount. It is removed afterwards, with any process that is left in it."""
        path = Path(tempfile.mkdtemp(prefix="alfwrapper-test-", dir=cgroups.mount_point()))
        path.chmod(0o755)
        sh(f"chown {owner} {path} {path}/cgroup.procs")
        self.callback(_remove_cgroup, path)
        return path

    def neighbour(self, name="veth0", number=1):
        """Another host behind a veth: it is 10.N.0.2, 10.N.0.3, fd0N::2 and fd0N::3, and we are .1 and ::1."""
        other = self.namespace()
        ip(
            f"link add {name} address 02:00:00:00:0{number}:01 type veth peer eth0 netns {other.path}",
            f"addr add 10.{number}.0.1/24 dev {name}",
            f"addr add fd0{number}::1/64 dev {name}",
            f"link set {name} up",
        )
        addresses = [each for host in (2, 3) for each in (f"10.{number}.0.{host}/24", f"fd0{number}::{host}/64")]
        with other.entered():
            ip(f"link set eth0 address 02:00:00:00:0{number}:02 up", *(f"addr add {a} dev eth0" for a in addresses))
            eventually(lambda: "state UP" in sh("ip link show eth0"))
        eventually(lambda: "state UP" in sh(f"ip link show {name}"))
        return other

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name("draft")
        draft.write_bytes(text if isinstance(text, bytes) else text.encode())
        draft.chmod(mode)
        return draft.rename(path)

    def _process(self, command, **how):
        return subprocess.Popen(command, **how)

    def popen(self, command, env=(), **how):
        process = self._process(
            list(map(str, command)), cwd=self.folder, env={**self.environment, **dict(env)}, text=True, **how
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def spawn(self, *words, user=None, caps=(), sockets=(), before=(), env=(), **how):
        prefix, fds = passing(sockets) if sockets else ([], ())
        if user:
            prefix, env = prefix + as_user(user, *caps), {"XDG_STATE_HOME": f"{self.folder}/state/{user}", **dict(env)}
        how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **how}
        return self.popen([*before, *prefix, PYTHON, "-m", "alfwrapper", *words], env, pass_fds=fds, **how)

    def run(self, *words, **how):
        process = self.spawn(*words, **how)
        out, err = process.communicate(timeout=120)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def ok(self, *words, **how):
        done = self.run(*words, **how)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def fails(self, *words, **how):
        """Gives the one line that it said."""
        done = self.run(*words, **how)
        lines = [line for line in done.stderr.splitlines() if "so the broker loads" not in line]
        assert (done.returncode, done.stdout, len(lines)) == (2, "", 1), (done.stdout, done.stderr)
        return lines[0]

    def start(self, *words, **how):
        """Runs alfwrapper with the echo service as its program."""
        self._logs += 1
        log, errors = self.write(f"log{self._logs}", "", 0o666), self.folder / f"errors{self._logs}"
        with errors.open("w") as file:
            process = self.spawn(*words, PYTHON, "-IS", self.product / "echo_service.py", log, stderr=file, **how)
        assert select.select([process.stdout], [], [], 120)[0] and process.stdout.readline() == "ready\n", (
            errors.read_text()
        )
        return Service(process, log, errors)

    def serve(self, *rules, name="web", port=PORT, **how):
        """TCP and UDP, both families."""
        return self.start("run", "--listen", port, "--listen", f"udp:{port}", "--name", name, *rules, "--", **how)

    def status(self, name="web", **how):
        return json.loads(self.ok("status", name, "--json", **how))["filters"][0]

    def drops(self, name="web"):
        return {reason: count for reason, count in self.status(name)["dropped"].items() if count}

    def key(self, name="laptop", user=None):
        self.ok("keygen", f"{name}.key")
        os.chown(self.folder / f"{name}.key", user or 0, 0)
        return self.folder / f"{name}.key"
