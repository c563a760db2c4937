"""CAP_BPF alone, the broker, and no help at all."""

import contextlib
import json
import os
import random
import socket
import struct
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from lab import PORT, dropped, eventually, served, sh, tap

from alfwrapper.addresses.prefixes import BITS, Prefix, parse_address
from alfwrapper.bpf.broker import wire

ALICE, BOB = 1234, 1235
ENABLE = "systemctl enable --now alfwrapper-broker.socket"


class Broker:
    def __init__(self, lab):
        self._lab = lab
        self._listener = lab.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(wire.PATH)
        lab.callback(os.unlink, wire.PATH)
        os.chmod(wire.PATH, 0o666)
        self._listener.listen(128)
        sh("install -d -o 999 /run/broker-cache")
        self.start()

    def start(self, *quotas):
        how = {"user": 999, "caps": ["bpf", "sys_admin", "net_admin"], "env": {"CACHE_DIRECTORY": "/run/broker-cache"}}
        self.process = self._lab.spawn("broker", *quotas, sockets=[self._listener], **how)

    def restart(self, *quotas):
        self.process.kill()
        self.process.wait()
        self.start(*quotas)


@pytest.fixture
def broker(lab):
    return Broker(lab)


def call_as(uid):
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.seteuid(uid)
    try:
        channel.connect(wire.PATH)
    finally:
        os.seteuid(0)
    channel.settimeout(60)
    return channel


def ask(uid, data, fds=()):
    with call_as(uid) as channel:
        socket.send_fds(channel, [data], fds)
        return wire.parse_reply(channel.recv(wire.MAX_REPLY))


def random_rules(chance):
    rules, probes = [], set()
    for _ in range(chance.randint(1, 5)):
        near = parse_address(chance.choice(["127.1.0.0", "2001:db8:1::"]))
        bits = BITS[near.version]
        prefix = Prefix(near.version, near.network | chance.getrandbits(5), bits).widened(bits - chance.randint(0, 6))
        rules += [chance.choice(["--allow", "--deny"]), str(prefix)]
        edges = (prefix.network - 1, prefix.network, prefix.last, prefix.last + 1)
        probes.update(str(Prefix(near.version, number, bits)) for number in edges)
    return rules, sorted(probes)


@pytest.mark.parametrize("seed", range(6))
def test_all_three_ways_agree_with_explain(lab, seed):
    # An IPv6 allow list can take more TCP-MD5 keys than Debian 12 has room for.
    sh("echo 131072 >/proc/sys/net/core/optmem_max")
    rules, probes = random_rules(random.Random(seed))
    # One address is always in, so that every run has a pass to wait for.
    rules += ["--allow", "127.9.9.9"] if "--allow" in rules else []
    allowed = {address for address in probes if lab.run("explain", address, *rules).returncode == 0}
    services = {1001: lab.serve(*rules, port=1001, user=ALICE, caps=["bpf", "net_bind_service"])}
    services[2002] = lab.serve(*rules, port=2002, user=ALICE)
    Broker(lab)
    services[3003] = lab.serve(*rules, port=3003, name="other", user=ALICE)
    assert [service.said().count("broker loads") for service in services.values()] == [0, 0, 1]
    assert "classic BPF" in services[2002].said()
    assert services[1001].said() == ""
    for port, service in services.items():
        for address in probes:
            if address in allowed:
                assert served(address, port) and served(address, port, udp=True)
            else:
                tap(address, port, udp=True)
                assert not served(address, port, wait=0.02)
        assert served("127.9.9.9", port, udp=True) and service.peers() == {"127.9.9.9", *allowed}


def test_cap_bpf_alone_loads_every_stock_rule_and_is_not_kept(lab):
    rules = ["--interface", "lo", "--mac", "00:00:00:00:00:00", "--rate", "100/s", "--knock-source-ports", "7000"]
    service = lab.serve(*rules, "--knock-key", lab.key(user=ALICE), user=ALICE, caps=["bpf"])
    for pid in (service.process.pid, lab.status(f"{ALICE}/web")["keeper_pid"]):
        assert sh(f"grep -E 'Cap(Prm|Amb|Inh)' /proc/{pid}/status").split()[1::2] == ["0" * 16] * 3
    assert dropped("::1")
    lab.ok("knock", "::1", PORT, "--key", "laptop.key")


@pytest.mark.parametrize("rule", ["--rate=1/s", "--interface=lo", "--knock-source-ports=7000", "--dry-run"])
def test_rule_that_needs_help_is_refused_with_the_admins_line(lab, rule):
    assert ENABLE in lab.fails("run", "--listen", PORT, "--allow", "::1", rule, "--", "id", user=ALICE)


@pytest.mark.parametrize("listen", [PORT, f"udp:{PORT}"])
def test_list_too_long_without_privilege_is_refused(lab, listen):
    lab.write("list", "".join(f"10.0.{n >> 7}.{n << 1 & 255}\n" for n in range(3000)))
    assert ENABLE in lab.fails("run", "--listen", listen, "--deny-file", "list", "--", "id", user=ALICE)


def test_broker_gives_knocks_live_changes_watch_and_reload(lab, broker):
    lab.write("list", "127.0.0.2")
    rules = ["--allow-file", "list", "--knock-key", lab.key(user=ALICE), "--interface", "lo", "--rate", "99/s"]
    service = lab.start("run", "--listen", PORT, "--name", "web", *rules, "--", user=ALICE)
    assert "bpf" not in sh(f"ls -l /proc/{service.process.pid}/fd")
    watch = lab.spawn("watch", "web", user=ALICE)
    watch.stderr.readline()
    assert served("127.0.0.2") and dropped("::1") and "unlisted" in watch.stdout.readline()
    lab.ok("knock", "::1", PORT, "--key", "laptop.key")
    lab.ok("allow", "web", "127.0.0.4", user=ALICE)
    lab.write("list", "127.0.0.3")
    lab.ok("reload", "web", user=ALICE)
    assert lab.status(user=ALICE)["grants"][0]["by"] == "key laptop"
    broker.process.kill()
    assert served("127.0.0.3") and served("127.0.0.4") and dropped("127.0.0.2")


def test_broker_takes_no_c_and_no_watcher(lab, broker):
    for rule in ("--filter=subnets.c", "--knock=7000,9000"):
        assert "root" in lab.fails("run", "--listen", PORT, rule, "--", "id", user=ALICE)


def test_users_have_their_own_names_and_see_only_their_own(lab, broker):
    lab.serve("--allow", "127.0.0.2", port=2001, user=ALICE)
    lab.serve("--allow", "127.0.0.2", port=2002, name="roots")
    assert "no filters" in lab.ok("status", user=BOB)
    for name in ("web", f"{ALICE}/web", "roots", "root/roots"):
        assert "no such filter" in lab.fails("allow", name, "any", user=BOB)
    lab.serve("--allow", "127.0.0.2", port=2003, user=BOB)
    lab.ok("allow", "web", "any", user=BOB)
    assert served("127.0.0.3", 2003) and dropped("127.0.0.3", 2001) and dropped("127.0.0.3", 2002)
    names = [report["name"] for report in json.loads(lab.ok("status", "--json"))["filters"]]
    assert names == ["roots", f"{ALICE}/web", f"{BOB}/web"]
    assert "as that user" in lab.fails("reload", f"{ALICE}/web")
    for number in sh("bpftool map show | grep labe | cut -d: -f1").split():
        assert "no such filter" in ask(4321, wire.Request(wire.TOKENS, int(number)).packed()).text


def test_quotas_are_per_user_and_survive_a_restart(lab, broker):
    carol = 20000 + os.getpid() % 20000  # Quotas are host-wide, so this user must be new.
    broker.restart("--filters", "2", "--memory", "64")
    first, _ = (lab.serve("--allow", "::1", port=port, name=f"n{port}", user=carol) for port in (2001, 2002))
    broker.restart("--filters", "2", "--memory", "64")
    third = ("run", "--listen", 2003, "--allow", "::1", "--", "true")
    assert "quota is 2 filters" in lab.fails(*third, user=carol)
    assert "quota is 64 MiB" in ask(carol, wire.Request(wire.TABLE, 750).packed()).text
    lab.ok(*third, user=carol + 1)
    first.stop()
    eventually(lambda: lab.run(*third, user=carol).returncode == 0)


def test_silent_and_lingering_clients_hold_up_no_one(lab, broker):
    with socket.create_server(("127.0.0.1", 1)), socket.create_connection(("127.0.0.1", 1)) as stuck:
        stuck.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                stuck.send(bytes(1 << 20))
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
        broker.process.send_signal(19)
        silent = [lab.enter_context(call_as(BOB)) for _ in range(40)]
        socket.send_fds(silent[-1], [b"x"], [stuck.fileno()])
        stuck.close()
        broker.process.send_signal(18)
        lab.serve("--allow", "127.0.0.2", user=ALICE)
        assert served("127.0.0.2") and dropped("127.0.0.3")


def test_dry_run_that_is_turned_off_needs_no_privilege(lab):
    lab.serve("--rules", lab.write("rules", "Allow=127.0.0.2\nDryRun=no\n"), user=ALICE)
    assert served("127.0.0.2") and dropped("127.0.0.3")


def test_keeper_is_recognised_when_proc_hides_it(lab, broker):
    hidden = ["unshare", "-m", "sh", "-ec", 'mount -t proc -o hidepid=2 proc /proc; exec "$@"', "sh"]
    how = {"user": ALICE, "before": hidden}
    lab.start("run", "--listen", PORT, "--name", "web", "--knock-key", lab.key(user=ALICE), "--", **how)
    keeper = lab.status(f"{ALICE}/web")["keeper_pid"]
    lab.ok("reload", "web", **how)
    assert keeper and lab.status(**how)["keeper_pid"] == keeper
    os.kill(keeper, 9)
    eventually(lambda: not lab.status(**how)["keeper_pid"])
    lab.ok("reload", "web", **how)
    assert lab.status(**how)["keeper_pid"] not in (None, keeper)


def test_command_waits_for_its_turn_at_a_busy_broker(lab, broker):
    lab.serve("--allow-file", lab.write("list", "127.0.0.2"), user=ALICE)
    lab.write("list", "127.0.0.3")
    with contextlib.ExitStack() as others:
        for _ in range(16):
            others.enter_context(call_as(ALICE))
        reloads = [lab.spawn("reload", "web", user=ALICE) for _ in range(4)]
        time.sleep(2)
    assert [each.wait(120) for each in reloads] == [0] * 4 and served("127.0.0.3") and dropped("127.0.0.2")


def test_many_filters_are_listed_through_the_broker_with_few_descriptors(lab, broker):
    dave = 40000 + os.getpid() % 20000
    broker.restart("--filters", "60", "--memory", "4096")
    for number in range(50):
        sock = lab.enter_context(socket.create_server(("127.0.0.1", 2000 + number)))
        with call_as(dave) as channel:
            socket.send_fds(channel, [wire.Request(wire.CREATE, 1, (), f"n{number:02}").packed()], [sock.fileno()])
            fds = socket.recv_fds(channel, wire.MAX_REPLY, wire.MAX_FDS)[1]
        sock.setsockopt(socket.SOL_SOCKET, 50, fds[-1])
        for fd in fds:
            os.close(fd)
    listed = lab.run("status", "--json", user=dave, before=["prlimit", "--nofile=320"])
    assert [each["name"] for each in json.loads(listed.stdout)["filters"]] == [f"n{n:02}" for n in range(50)]


def test_user_with_no_writable_home_gets_different_names_in_parallel(lab, broker):
    how = {"user": 60000 + os.getpid() % 5000, "env": {"XDG_STATE_HOME": "/nonexistent"}}
    program = ("--", "sh", "-c", "echo started; exec sleep 99")
    starts = [lab.spawn("run", "--listen", PORT + n, "--allow", "::1", *program, **how) for n in range(4)]
    assert [start.stdout.readline() for start in starts] == ["started\n"] * 4
    assert len({each["name"] for each in json.loads(lab.ok("status", "--json", **how))["filters"]}) == 4


def test_broker_refuses_what_is_not_a_request(lab, broker):
    create = wire.Request(wire.CREATE, 1, (), "web").packed()
    with open(os.devnull) as file, socket.socket(socket.AF_UNIX) as local, socket.socket() as tcp:
        for data, fds in (
            (create, []),
            (create, [file]),
            (create, [local]),
            (create + b"x", [tcp]),
            (b"int filter", []),
        ):
            assert ask(BOB, data, [each.fileno() for each in fds]).status == wire.REFUSED
        assert "version 1" in ask(BOB, b"ALFB\2" + create[5:]).text
        assert ask(0, wire.Request(wire.LIST).packed()).status == wire.REFUSED
        assert ask(BOB, create, [tcp.fileno()]).status == wire.DONE


VALID = wire.Request(wire.CREATE, 3, ("keys",), "web").packed()


@given(st.lists(st.tuples(st.integers(0, len(VALID) - 1), st.integers(0, 255)), max_size=3))
@example([])
def test_request_has_one_spelling_or_is_refused(changes):
    data = bytearray(VALID)
    for at, value in changes:
        data[at] = value
    try:
        request = wire.parse_request(bytes(data))
    except ValueError:
        assert data != VALID
    else:
        assert request.packed() == data and "/" not in request.name
