"""Without a guard on a cgroup, a program still cannot bind its address again without the filter."""

import socket
import subprocess

import pytest
from lab import PORT, PYTHON, dropped, eventually, served
from own_ports import Program

from alfwrapper.kernel import listening
from alfwrapper.kernel.sockets import Endpoint

WAYS = {"CAP_BPF": {"user": 1234, "caps": ["bpf"]}, "no privilege": {"user": 1234}}
RUN = ("run", "--listen", PORT, "--listen", f"udp:{PORT}", "--allow", "127.0.0.2")
IN_USE = "OSError"


def is_free():
    with socket.socket(socket.AF_INET6) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind(("::", PORT))
        except OSError:
            return False
    return True


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_address_stays_taken_until_the_program_ends(lab, way):
    for _ in range(2):
        program = Program(lab, *RUN, **way)
        program(f"inherit('tcp', {PORT}, 3), inherit('udp', {PORT}, 4)")
        assert served("127.0.0.2") and dropped("127.0.0.3")
        program(f"close('tcp', {PORT}), close('udp', {PORT})")
        assert [program(f"listen({kind!r}, {PORT})") for kind in ("tcp", "udp")] == [IN_USE, IN_USE]
        assert program("listen('tcp', 5000)") is None
        assert program(f"open('/proc/self/task/{program.pid}/children').read()") == ""
        assert "warning" not in program.end()
        eventually(is_free)


DAEMON = f"""
import os, socket, sys
os.closerange(3, 100)
if os.fork() or os.setsid() or os.fork():
    os._exit(0)
sys.stdin.readline()
try:
    socket.create_server(("", {PORT}))
except OSError as error:
    print(error.strerror[:22])
"""


def test_address_stays_taken_for_a_program_that_goes_into_the_background(lab):
    process = lab.spawn(*RUN, "--", PYTHON, "-c", DAEMON, user=1234, stdin=subprocess.PIPE)
    assert process.wait() == 0
    assert "in use" in lab.fails(*RUN, "--", "true", user=1234)
    assert process.communicate("\n")[0] == "Address already in use\n"
    eventually(is_free)


def test_program_is_not_started_if_nothing_can_hold_its_address(lab):
    done = lab.run(*RUN, "--", "echo", "started", user=4321, before=["prlimit", "--nproc=1"])
    assert (done.returncode, done.stdout) == (2, "") and "TasksMax=" in done.stderr


@pytest.mark.parametrize("is_tcp", [True, False], ids=["tcp", "udp"])
def test_restart_waits_for_the_address_that_the_last_run_still_holds(lab, monkeypatch, is_tcp):
    where = [Endpoint(is_tcp, "127.0.0.1", PORT)]
    held = lab.enter_context(socket.socket(type=socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM))
    held.bind(("127.0.0.1", PORT))
    monkeypatch.setattr(listening.time, "sleep", lambda _: held.close())
    created = [lab.enter_context(listening.create(where[0], where))]
    listening.reserve(created, where)
    listening.open_all(created, where)
    assert created[0].getsockname() == ("127.0.0.1", PORT) and held.fileno() == -1
