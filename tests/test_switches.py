"""One compiled image serves every combination of stock rules."""

import functools
import itertools

import pytest
from lab import NOBODY, PORT, PYTHON, dropped, served, sh

from alfwrapper.bpf import switches
from alfwrapper.bpf.loader import Loader
from alfwrapper.kernel.bpf import INSTRUCTION

KINDS = switches.NAMES[:-2]
MAPS = {
    "interfaces": {"links", "altnames", "keeper"},
    "trusted_interfaces": {"links", "altnames", "keeper"},
    "macs": set(),
    "sequence": {"grants", "steps", "keeper"},
    "source_ports": {"grants", "steps"},
    "keys": {"grants", "clock", "seen", "spent", "scratch", "keeper", "held", "wanted"},
    "rate": {"rates"},
    "flow_rate": {"rates", "open_flows"},
    "outgoing": {"refusals"},
    "reject": {"rejections", "keeper"},
    "sections": set(),
}
ALWAYS = {"rules", "live", "any_live", "counters", "watch", "events", "exempt", "flows", "peers", "histories"}


@functools.cache
def switches_in(code):
    return frozenset(switches.NAMES[row[3]] for row in INSTRUCTION.iter_unpack(code) if row[:2] == (0x15, 10))


@pytest.mark.parametrize("hardened", [False, True])
def test_every_combination_has_the_maps_of_its_kinds_and_no_switch_left(lab, monkeypatch, hardened):
    # Most programs have only a few of the switches, so many combinations ask the same of them.
    once = functools.cache(switches.set_to)
    monkeypatch.setattr(switches, "set_to", lambda code, on: once(code, switches_in(code).intersection(on)))
    loader = Loader(0, hardened=hardened)
    for kinds in (list(each) for size in range(len(KINDS) + 1) for each in itertools.combinations(KINDS, size)):
        assert loader.shapes(kinds, ["tcp", "udp", "cgroup"]).keys() == ALWAYS.union(*map(MAPS.get, kinds))
        rows = INSTRUCTION.iter_unpack(loader._stock_program("udp", kinds).code)
        assert (0x15, 10) not in {row[:2] for row in rows}


def test_after_an_installation_no_stock_rule_needs_the_compiler(lab):
    sh("mount -t tmpfs -o mode=755 tmpfs /var/cache/alfwrapper")
    lab.callback(sh, "umount /var/cache/alfwrapper")
    install = "import os; os.umask(0o77); from alfwrapper.bpf import stock; stock.compile_all()"
    assert lab.popen([PYTHON, "-c", install]).wait(timeout=600) == 0
    sh("mount -t tmpfs tmpfs /usr/lib/python3/dist-packages/bcc")
    lab.callback(sh, "umount /usr/lib/python3/dist-packages/bcc")
    lab.neighbour("eth0")

    rules = ["--allow", "127.0.0.5", "--rate", "99/s", "--interface", "lo", "--knock-source-ports", "7000,9000"]
    lab.serve(*rules, "--knock", "7000,9000,8000", "--knock-key", lab.key(), "--connect-deny", "10.0.0.0/8")
    lab.serve(*rules, "--knock-key", lab.key("own", NOBODY), name="b", port=PORT + 1, user=NOBODY, caps=["bpf"])
    for port, udp in itertools.product((PORT, PORT + 1), (False, True)):
        assert served("127.0.0.5", port, udp) and dropped("127.0.0.6", port, udp)
    lab.ok("xdp", "attach", "eth0", "--deny", "10.1.0.2")
    assert "python3-bpfcc" in lab.fails("check", "--filter", "subnets.c"), "the control: BCC is really missing"


@pytest.mark.parametrize("address", [f"{PORT}", f"udp:{PORT}"])
def test_port_opens_only_when_all_else_is_done(lab, address):
    """Even with an empty cache, no process is started and no eBPF call is made once clients can come."""
    sh("mount -t tmpfs -o mode=755 tmpfs /var/cache/alfwrapper")
    lab.callback(sh, "umount /var/cache/alfwrapper")
    trace = ["strace", "-o", "calls", "-e", "trace=bind,listen,bpf,clone,clone3,vfork,execve,rename"]
    done = lab.run("run", "--listen", address, "--interface", "lo", "--", "/bin/true", before=trace)
    assert (done.returncode, done.stderr) == (0, "")
    calls = [line for line in (lab.folder / "calls").read_text().splitlines() if line[0].isalpha()]
    opening = f"htons({PORT})" if "udp" in address else ", 65535)"
    assert opening in calls[-2] and calls[-1].startswith('execve("/bin/true"'), calls[-5:]
