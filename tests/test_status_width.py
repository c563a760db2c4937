"""`status` fits the terminal, and loses nothing by it."""

import fcntl
import os
import pty
import re
import struct
import termios
from contextlib import suppress

import pytest
from lab import PYTHON, inside
from test_reporting import Service

ADDRESSES = [f"udp:127.0.{network}.255:{port}" for network in range(100, 107) for port in (137, 138)]
NAME_SERVER = """
import socket, sys
held = []
for _, host, port in (word.split(":") for word in sys.argv[1:]):
    held.append(socket.socket(type=socket.SOCK_DGRAM))
    held[-1].bind((host, int(port)))
print(flush=True)
sys.stdin.read()
"""


def on_terminal(lab, width, *words):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, width, 0, 0))
    process, text = lab.spawn(*words, stdout=terminal), b""
    os.close(terminal)
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # The end of a terminal reads as an error.
        while more := file.read(4096):
            text += more
    assert process.wait() == 0
    return text.decode().splitlines()


@pytest.fixture
def name_server(lab):
    path, allowed = lab.cgroup(), [f"2001:db8:{number:x}::/48" for number in range(1, 20)]
    lab.ok("attach", "--cgroup", path, "--name", "nmbd", "--allow", " ".join(allowed))
    lab.popen([*inside(path), PYTHON, "-c", NAME_SERVER, *ADDRESSES], stdin=-1, stdout=-1).stdout.readline()
    return allowed


@pytest.mark.parametrize("width", [72, 80, 132])
def test_many_addresses_and_long_rules_fit_and_are_all_shown(lab, name_server, width):
    lines = on_terminal(lab, width, "status", "nmbd")
    assert max(map(len, lines)) <= width and lines[1].split() == ["nmbd", "-", "udp:137,138", "0", "0"]
    assert {*ADDRESSES, *name_server} <= set(re.split(r"[\s=]", "\n".join(lines)))


def test_in_a_pipe_the_table_is_narrow_and_a_rule_is_one_line(lab, name_server):
    lines = lab.ok("status").splitlines()
    assert [line.split(None, 1) for line in lines if len(line) > 80] == [["rule", f"Allow={' '.join(name_server)}"]]


def test_suggested_rules_can_be_pasted_from_a_narrow_terminal(lab):
    service = Service(lab, "ConnectAllow=127.0.0.1\nDryRun=yes")
    wanted = [f"udp 2001:db8:aaaa:bbbb::{number} 443" for number in range(1, 7)]
    service.tries(*wanted)
    lines = [line for line in on_terminal(lab, 80, "status", "web") if line.strip().startswith("Connect")]
    assert max(map(len, lines)) <= 80
    lab.write("rules", "\n".join(lines))
    lab.ok("reload", "web")
    assert service.tries(*wanted, "udp 2001:db8:aaaa:bbbb::1 444") == ["allowed"] * 6 + ["refused"]
