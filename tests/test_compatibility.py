"""What earlier releases offered and stored must keep working.

These tests use only the command line and stored bytes, so that they hold however the code is arranged.
"""

import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import time
from hashlib import blake2s
from pathlib import Path

import pytest
from lab import PORT, PYTHON, client, connect, dropped, echoes, eventually, served, sh, tap
from own_ports import Program

ALICE = 1801  # The broker counts a user's filters across the machine, so no other test file uses this user.
BROKER = "/run/alfwrapper-broker.sock"
SPENT_TOKENS = Path("/var/lib/alfwrapper/spent-tokens")
SECRET = bytes(range(32))
KEY_FILE = f"alfwrapper-key-1 {SECRET.hex()}\n"

VERBS = (
    *("run", "attach", "protect", "check", "explain", "status", "watch", "allow", "deny", "forget", "reload"),
    *("keygen", "knock", "xdp", "doctor", "install", "broker"),
)
SOCKET_RULES = (
    ("Allow", "--allow", "127.0.1.0/24, 2001:db8::/48 link-local multicast"),
    ("Deny", "--deny", "127.0.1.128/25 private"),
    ("AllowFile", "--allow-file", "partners.txt"),
    ("DenyFile", "--deny-file", "feed.txt"),
    ("Interface", "--interface", "lo"),
    ("MAC", "--mac", "02:00:00:00:01:02"),
    ("Knock", "--knock", "7000,9000:udp,8000"),
    ("KnockSourcePorts", "--knock-source-ports", "7100,9100"),
    ("KnockKeyFile", "--knock-key", "laptop.key"),
    ("KnockOpen", "--knock-open", "5min"),
    ("KnockTimeout", "--knock-timeout", "20s"),
    ("KnockSkew", "--knock-skew", "1min"),
    ("KnockWide", "--knock-wide", None),
    ("Rate", "--rate", "10/s"),
    ("Filter", "--filter", "helpers.c"),
    ("Set", "--set", "blocked,123,1"),
    ("DryRun", "--dry-run", None),
)
XDP_RULES = (*SOCKET_RULES[:4], ("DenyPort", "--deny-port", "23,6000-6063:tcp"), SOCKET_RULES[-1])

# Uses every name in alfwrapper.h, and every type that --set fills.
HELPERS = """
#include "alfwrapper.h"
#define PACKED __attribute__((packed))
struct index { u32 n; } PACKED;
struct portnumber { u16 n; } PACKED;
struct interface { u32 n; } PACKED;
struct address4 { u32 n; } PACKED;
struct address6 { u64 high, low; } PACKED;
struct subnet4 { struct address4 address; u8 length; } PACKED;
struct subnet6 { struct address6 address; u8 length; } PACKED;
struct prefix4 { u32 length; u32 address; } PACKED;
struct prefix6 { u32 length; u32 address[4]; } PACKED;
BPF_HASH(blocked, struct portnumber, u8);
BPF_HASH(links, struct interface, struct index);
BPF_HASH(hosts4, struct address4, struct subnet4);
BPF_HASH(hosts6, struct address6, struct subnet6);
BPF_LPM_TRIE(nets4, struct prefix4, u8, 4);
BPF_LPM_TRIE(nets6, struct prefix6, u8, 4);
_Static_assert(ALF_PASS == -1 && ALF_DROP == 0, "results");
_Static_assert(ALF_TRANSPORT == 0 && ALF_NETWORK == -0x100000 && ALF_LINK == -0x200000, "offsets");

ALF_INLINE bool listed(struct __sk_buff *skb, struct alf_address *source)
{
    if (source->version == 4) {
        struct prefix4 key = {32, source->word[0]};
        struct address4 host = {load_word(skb, ALF_NETWORK + 12)};
        return nets4.lookup(&key) || hosts4.lookup(&host);
    }
    struct prefix6 key = {128, {source->word[0], source->word[1], source->word[2], source->word[3]}};
    struct address6 host = {__builtin_bswap64(source->half[0]), __builtin_bswap64(source->half[1])};
    return !alf_is_mapped(source) && (nets6.lookup(&key) || hosts6.lookup(&host));
}

int filter(struct __sk_buff *skb)
{
    struct alf_address source;
    if (alf_established(skb))
        return ALF_PASS;
    struct portnumber port = {alf_source_port(skb)};
    struct interface link = {skb->ingress_ifindex};
    if (!alf_source(skb, &source) || !links.lookup(&link) || (alf_opening(skb) && blocked.lookup(&port)))
        return ALF_DROP;
    return listed(skb, &source) && (ALF_TCP || load_byte(skb, ALF_TRANSPORT + 8) == 'p') ? ALF_PASS : ALF_DROP;
}
"""

# The drop-ins exactly as `protect` wrote them.
NOTICE = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"
SOCKET_DROP_IN = f"""{NOTICE}# The socket was stopped before, and --undo stops it again.
[Socket]
ExecStartPost=+COMMAND attach --unit %n

[X-Alfwrapper]
Allow=192.0.2.0/24 localhost
Deny=192.0.2.7
"""
SERVICE_DROP_IN = f"""{NOTICE}# Started without its socket, the service could bind the port by itself, unfiltered.
[Unit]
Requires=web.socket
After=web.socket

[Service]
ExecStartPre=+COMMAND attach --verify --unit web.socket
"""
PIP_COMMAND = (
    '/usr/bin/python3 -I -S -c "import sys; sys.path.append(sys.argv.pop(1)); '
    'from alfwrapper.cli import main; sys.exit(main())" FOLDER'
)


@pytest.fixture
def old(first_release):
    """Keyword arguments that make the lab run the first release."""
    return {"env": {"PYTHONPATH": str(first_release)}}


@pytest.fixture
def last(last_release):
    Path("/var/lib/alfwrapper/kept-entries.sqlite").unlink(missing_ok=True)  # That release cannot read the current one.
    return {"env": {"PYTHONPATH": str(last_release)}}


@pytest.fixture(autouse=True)
def files(lab):
    lab.write("laptop.key", KEY_FILE, 0o600)
    lab.write("partners.txt", "127.0.2.0/24\n")
    lab.write("feed.txt", "# a feed\n127.0.2.7\n")
    lab.write("helpers.c", HELPERS)


def token(clock_ahead=0):
    stamp = int((time.time() + clock_ahead) * 1000)
    body = b"ALFK" + struct.pack(">BBHI12sQ16x", 1, 0, PORT, 0xBED5FEF6, os.urandom(12), stamp)
    return body + blake2s(body, key=SECRET, digest_size=16).digest()


def send(source, signed):
    tap(source, udp=True, data=signed)


def output(process):
    text, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return text


def test_every_verb_keeps_its_flags(lab, old):
    def flags(*words, **how):
        options = re.findall(r"^  (-.*?)(?:  |$)", lab.ok(*words, "--help", **how), re.MULTILINE)
        return {(flag, bool(value)) for line in options for flag, value in re.findall(r"(-[\w-]+)( \w)?", line)}

    assert {("--listen", True), ("--inetd", False)} <= flags("run", **old)
    for words in ([], *([verb] for verb in VERBS)):
        assert flags(*words, **old) <= flags(*words), words
    assert re.fullmatch(r"alfwrapper \d+\.\d+\.\d+\n", lab.ok("--version"))


@pytest.mark.parametrize(("kind", "rules"), [((), SOCKET_RULES), (("--xdp",), XDP_RULES)], ids=["socket", "xdp"])
def test_every_rule_is_accepted_as_a_flag_and_as_a_key(lab, old, kind, rules):
    keys = "".join(f"{key}={value or 'yes'}\n" for key, _, value in rules)
    hook = "[Socket]\nListenStream=8080\nExecStartPost=+alfwrapper attach --unit %n\n"
    lab.write("web.socket", f"{hook}[X-Alfwrapper]\n{keys}")
    forms = [[word for _, *words in rules for word in words if word], ["--rules", lab.write("rules", keys)]]
    if not kind:
        forms.append(["--unit", "./web.socket"])
    for form in forms:
        for how in (old, {}):
            summary = lab.ok("check", *kind, *form, **how)
            assert re.findall(r"^(\w+)=", summary, re.MULTILINE) == [key for key, _, _ in rules]


def test_explain_gives_the_same_verdicts_and_exit_statuses(lab, old):
    rules = [word for _, *words in SOCKET_RULES[:5] for word in words]
    verdicts = {"127.0.1.1": 0, "127.0.1.200": 1, "127.0.2.1": 0, "127.0.2.7": 1, "10.0.0.1": 1, "fe80::1": 0, "x": 2}
    for address, status in verdicts.items():
        before, now = (lab.run("explain", address, "--via", "lo", *rules, **how) for how in (old, {}))
        assert before.returncode == now.returncode == status
        assert before.stdout.split()[:2] == now.stdout.split()[:2]


def assert_includes(now, before, path="status"):
    """Objects may gain fields. Everything else keeps its type, and its value unless that varies between runs."""
    assert type(now) is type(before), path
    if isinstance(before, dict):
        for field, value in before.items():
            assert field in now, f"{path}.{field}"
            assert_includes(now[field], value, f"{path}.{field}")
    elif isinstance(before, list):
        assert len(now) == len(before), path
        for pair in zip(now, before):
            assert_includes(*pair, path)
    elif not path.endswith(("seconds_left", "_seconds", "keeper_pid", "rules")):
        assert now == before, path


def test_json_and_metrics_keep_their_fields_types_and_values(lab, old):
    lab.neighbour()
    reports, metrics = [], []
    for how in (old, {}):
        service = lab.serve("--knock-key", "laptop.key", "--deny-file", "feed.txt", **how)
        lab.ok("xdp", "attach", "veth0", "--name", "edge", "--mode", "generic", "--deny", "10.1.0.3", **how)
        lab.ok("allow", "web", "127.0.0.9", **how)
        lab.ok("deny", "web", "2001:db8::/64", "--for", "1h", **how)
        lab.ok("deny", "edge", "--port", "6000-6010:udp", **how)
        send("127.0.0.2", token())
        send("127.0.0.3", token(clock_ahead=1000))
        for source in ("127.0.0.9", "127.0.2.7", "127.0.0.4"):
            tap(source, udp=True)
        report = json.loads(lab.ok("status", "--json", **how))
        report["filters"].sort(key=lambda each: each["name"])
        report["filters"][0].update(
            passed=type(report["filters"][0]["passed"])()
        )  # The neighbour sends its own frames.
        reports.append(report)
        lines = lab.ok("status", "--prometheus", **how).splitlines()
        metrics.append({line for line in lines if line.startswith("# TYPE") or 'name="web"' in line})
        lab.ok("xdp", "detach", "veth0", **how)
        service.stop()
        eventually(lambda: not json.loads(lab.ok("status", "--json"))["filters"])
    web = reports[0]["filters"][1]
    assert web["grants"] and len(web["live"]) == 2 and web["last_clock_skew_seconds"] and web["keeper_pid"]
    assert_includes(reports[1], reports[0])
    assert 'alfwrapper_dropped_packets_total{name="web",unit="",reason="denied"} 1' in metrics[0]
    assert metrics[0] <= metrics[1]


def test_c_helpers_and_map_types_keep_their_meaning(lab):
    entries = ["blocked,7123,1", "links,0,lo", "nets4,127.0.1.0/24,1", "nets6,2001:db8:1::/48,1"]
    entries += ["hosts4,127.0.0.5,10.0.0.0/8", "hosts6,2001:db8::5,fd00::/8"]
    service = lab.serve("--filter", "helpers.c", *(f"--set={entry}" for entry in entries))
    tap("127.0.1.9", udp=True, data=b"no p")
    for udp in (False, True):
        tap("127.0.1.9", udp=udp, source_port=7123, data=b"p")
        assert all(served(source, udp=udp) for source in ("127.0.1.1", "2001:db8:1::1", "127.0.0.5", "2001:db8::5"))
        assert dropped("127.0.0.6", udp=udp) and dropped("2001:db8::6", udp=udp)
    assert "127.0.1.9" not in service.peers()


def test_copies_of_the_shipped_filters_still_load(lab, first_release):
    for name, entry in (("subnets", "allow4,0,127.0.1.0/24"), ("interfaces", "interfaces,0,lo")):
        copy = lab.write(f"my-{name}.c", (first_release / f"filters/{name}.c").read_text())
        words = ("--address", "::", "--port", PORT, "--type", "SOCK_DGRAM", "--user", "nobody", "--set", entry)
        service = lab.start(*words, copy)
        assert served("127.0.1.1", udp=True) and dropped("127.0.0.2", udp=True) == (name == "subnets")
        service.stop()


@pytest.mark.parametrize("server_is_old", [True, False], ids=["old server", "old client"])
def test_keys_and_knocks_work_between_releases(lab, old, server_is_old):
    server, knocker = (old, {}) if server_is_old else ({}, old)
    lab.ok("keygen", "phone.key", **old)
    rules = ("--knock", "7000,9000:udp", "--knock-source-ports", "7100,9100")
    lab.serve("--knock-key", "laptop.key", "--knock-key", "phone.key", *rules, **server)
    for knock in (
        ("--key", "laptop.key", "--service-port", PORT),
        ("--key", "phone.key", "--admit", "127.0.0.1"),
        ("--sequence", "7000,9000:udp"),
        ("--source-ports", "7100,9100"),
    ):
        assert dropped("127.0.0.1")
        lab.ok("knock", "127.0.0.1", PORT, "-4", "--timeout", "30s", *knock, **knocker)
        lab.ok("forget", "web", "127.0.0.1", **server)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_saved_by_an_editor_still_open(lab, encoding):
    lab.write("laptop.key", f"# my laptop\r\n{KEY_FILE}".encode(encoding), 0o600)
    lab.serve("--knock-key", "laptop.key")
    send("127.0.0.2", token())
    assert served("127.0.0.2") and dropped("127.0.0.3")


def test_token_spent_under_the_first_release_is_refused(lab, old):
    service = lab.serve("--knock-key", "laptop.key", **old)
    spent = token(clock_ahead=100)
    send("127.0.0.2", spent)
    assert served("127.0.0.2")
    eventually(lambda: spent[48:] in SPENT_TOKENS.read_bytes())
    os.kill(lab.status(**old)["keeper_pid"], signal.SIGKILL)
    service.stop()
    lab.serve("--knock-key", "laptop.key")
    send("127.0.0.2", spent)
    assert lab.drops() == {"replayed": 1} and dropped("127.0.0.2")
    send("127.0.0.2", token(clock_ahead=100))
    assert served("127.0.0.2")


@pytest.fixture
def start_broker(lab):
    def start(env=()):
        listener = lab.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(BROKER)
        lab.callback(os.unlink, BROKER)
        os.chmod(BROKER, 0o666)
        listener.listen(16)
        subprocess.run(["install", "-d", "-o", "999", "/run/broker-cache"], check=True)
        env = {"CACHE_DIRECTORY": "/run/broker-cache", **dict(env)}
        quotas = ("--filters", 16, "--memory", 512)
        lab.spawn("broker", *quotas, sockets=[listener], user=999, caps=["bpf", "sys_admin"], env=env)

    return start


def ask_broker(lab, operation, kinds=0, number=0, name=b"", sockets=()):
    """Sends a request of version 1. Gives each reply's status, maps and programs."""
    replies = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        os.seteuid(ALICE)
        try:
            channel.connect(BROKER)
        finally:
            os.seteuid(0)
        channel.settimeout(120)
        request = struct.pack("<4sBBBxI64s", b"ALFB", 1, operation, kinds, number, name)
        socket.send_fds(channel, [request], [sock.fileno() for sock in sockets])
        while not replies or replies[-1][0] == 1:
            data, fds, _, _ = socket.recv_fds(channel, 1024, 64)
            for fd in fds:
                lab.callback(os.close, fd)
            assert data[:5] == b"ALFB\x01"
            maps, programs = fds[: data[6]], fds[data[6] :]
            assert [os.readlink(f"/proc/self/fd/{fd}") for fd in fds] == (
                ["anon_inode:bpf-map"] * len(maps) + ["anon_inode:bpf-prog"] * len(programs)
            )
            replies.append((data[5], maps, programs))
    return replies


def test_broker_answers_raw_messages_of_version_1(lab, start_broker):
    start_broker()
    sock = lab.enter_context(client("127.0.0.1", source_port=PORT))
    [(status, maps, programs)] = ask_broker(lab, 1, kinds=0b11111, number=1, name=b"web", sockets=[sock])
    assert status == 0 and maps and programs
    [(status, table, no_programs)] = ask_broker(lab, 2, number=1)
    assert (status, len(table), no_programs) == (0, 1, [])
    *listed, end = ask_broker(lab, 4)
    assert end == (0, [], []) and (1, len(maps)) in [(status, len(found)) for status, found, _ in listed]
    assert ask_broker(lab, 3, number=2**32 - 1) == [(2, [], [])]


@pytest.mark.parametrize("broker_is_old", [False, True], ids=["old client", "old broker"])
def test_client_and_broker_of_different_releases_work_together(lab, old, last, start_broker, broker_is_old):
    start_broker(**(last if broker_is_old else {}))
    how = {"user": ALICE, **({} if broker_is_old else old)}
    os.chown(lab.folder / "laptop.key", ALICE, 0)
    rules = ("--allow-file", "partners.txt", "--interface", "lo", "--rate", "100/s", "--knock-key", "laptop.key")
    lab.start("run", "--listen", PORT, "--name", "web", *rules, "--", **how)
    assert served("127.0.2.1") and dropped("127.0.0.2")
    send("127.0.0.2", token())
    lab.ok("deny", "web", "127.0.2.1", **how)
    lab.write("partners.txt", "127.0.2.0/24\n127.0.3.0/24\n")
    lab.ok("reload", "web", **how)
    assert served("127.0.0.2") and served("127.0.3.1") and dropped("127.0.2.1") and dropped("127.0.4.1")
    assert lab.status(**how)["problems"] == []


@pytest.mark.parametrize("command", ["/usr/bin/alfwrapper", PIP_COMMAND], ids=["deb", "pip"])
def test_drop_ins_that_protect_wrote_are_understood(lab, command):
    command = command.replace("FOLDER", str(lab.product))
    lab.write("web.socket", "[Socket]\nListenStream=8080\n")
    lab.write("web.service", "[Service]\nExecStart=/bin/true\n")
    lab.write("web.socket.d/alfwrapper.conf", SOCKET_DROP_IN.replace("COMMAND", command))
    lab.write("web.service.d/alfwrapper-web.conf", SERVICE_DROP_IN.replace("COMMAND", command))
    lab.ok("check", "--unit", "./web.socket")
    statuses = [lab.run("explain", f"192.0.{host}", "--unit", "./web.socket").returncode for host in (2.1, 2.7, 3.1)]
    assert statuses == [0, 1, 1]


def test_command_line_in_the_drop_ins_of_a_pip_install_still_runs(lab, old):
    def python(*words, **how):
        return output(lab.popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **how))

    script = "from alfwrapper.system.own_command import *; print(*map(quote, shipped.python('cli')))"
    assert python(PYTHON, "-c", script, **old).strip() == PIP_COMMAND.replace("FOLDER", old["env"]["PYTHONPATH"])
    command = shlex.split(PIP_COMMAND.replace("FOLDER", str(lab.product)))
    assert python(*command, "run", "--listen", PORT, "--allow", "::1", "--", "echo", "started") == "started\n"
    assert "--verify" in python(*command, "attach", "--help")


def watch(lab, name):
    process = lab.spawn("watch", name, "--for", "60s")
    assert "watching" in process.stderr.readline()
    return process


def test_socket_filter_loaded_by_the_last_release_can_be_read_and_changed(lab, last):
    lab.write("phone.key", f"alfwrapper-key-1 {'ab' * 32}\n", 0o600)
    rules = "AllowFile=partners.txt\nDenyFile=feed.txt\nInterface=lo\nRate=1000/s\nKnockOpen=1h\n"
    rules += "Knock=7000,9000:udp\nKnockSourcePorts=7100,9100\nKnockKeyFile=phone.key\n"
    lab.write("rules", f"{rules}KnockKeyFile=laptop.key\n")
    lab.serve("--rules", "rules", **last)
    lab.ok("allow", "web", "127.0.0.9", **last)
    lab.ok("deny", "web", "127.0.2.8", "--for", "1h", **last)
    send("127.0.0.2", token())
    tap("127.0.0.3", 7000)
    tap("127.0.0.3", 9000, udp=True)

    def assert_verdicts(passing, dropping):
        for source in passing:
            assert served(source) and lab.ok("explain", source, "--name", "web", "--via", "lo").startswith("pass")
        for source in dropping:
            assert dropped(source) and lab.run("explain", source, "--name", "web", "--via", "lo").returncode == 1

    assert_verdicts(["127.0.0.2", "127.0.0.3", "127.0.0.9", "127.0.2.1"], ["127.0.0.4", "127.0.2.7", "127.0.2.8"])
    before = lab.status(**last)
    assert len(before["grants"]) == len(before["live"]) == 2 and not before["problems"]
    assert_includes(lab.status(), before)
    assert "DenyFile=feed.txt" in lab.ok("status")

    watcher = watch(lab, "web")
    tap("127.0.2.7", udp=True)
    assert watcher.stdout.readline().split()[1:5] == ["127.0.2.7", "lo", "drop", "denied"]

    with connect("127.0.2.1") as connection:
        assert echoes(connection)
        lab.ok("deny", "web", "127.0.2.1", "--kill")
        with pytest.raises(ConnectionError):
            echoes(connection)
    lab.ok("allow", "web", "2001:db8::9", "--for", "1h")
    lab.ok("forget", "web", "127.0.2.8", "--timed-deny")
    lab.ok("forget", "web", "127.0.0.9")
    assert_verdicts(["127.0.2.8", "2001:db8::9"], ["127.0.2.1", "127.0.0.9"])

    lab.write("feed.txt", "127.0.2.9\n")
    lab.ok("reload", "web")
    send("127.0.0.5", token())
    assert_verdicts(["127.0.2.7", "127.0.0.2", "127.0.0.5", "2001:db8::9"], ["127.0.2.9", "127.0.2.1"])
    lab.write("rules", rules)
    lab.ok("reload", "web")
    assert_verdicts(["127.0.0.3"], ["127.0.0.2"])
    assert lab.status()["problems"] == []


def test_reload_replaces_the_dead_keeper_of_a_filter_of_the_last_release(lab, last):
    lab.start(
        "run", "--listen", PORT, "--name", "web", "--knock-key", "laptop.key", "--knock", "7000,9000", "--", **last
    )
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    eventually(lambda: lab.status()["problems"])
    lab.ok("reload", "web")
    send("127.0.0.2", token())
    tap("127.0.0.3", 7000)
    tap("127.0.0.3", 9000)
    assert served("127.0.0.2") and served("127.0.0.3") and dropped("127.0.0.4")


def test_xdp_filter_loaded_by_the_last_release_can_be_read_and_changed(lab, last):
    other = lab.neighbour()
    lab.serve("--allow", "any")
    lab.write("feed.txt", "10.1.0.3\n")
    lab.ok("xdp", "attach", "veth0", "--name", "edge", "--deny-file", "feed.txt", "--deny-port", "23", **last)
    lab.ok("deny", "edge", "fd01::3", "--for", "1h", **last)

    def assert_verdicts(passing, dropping):
        for source in (*passing, *dropping):
            to = "fd01::1" if ":" in source else "10.1.0.1"
            with other.entered():
                assert served(source, udp=True, to=to) if source in passing else dropped(source, udp=True, to=to)
            verdict = lab.run("explain", source, "--name", "edge", "--port", f"{PORT}:udp")
            assert verdict.returncode == (0 if source in passing else 1)

    assert_verdicts(["10.1.0.2", "fd01::2"], ["10.1.0.3", "fd01::3"])
    before = lab.status("edge", **last)
    del before["passed"]  # The neighbour sends its own frames.
    assert_includes(lab.status("edge"), before)
    assert lab.run("explain", "10.1.0.2", "--name", "edge", "--port", 23).returncode == 1

    watcher = watch(lab, "edge")
    lab.ok("deny", "edge", "10.1.0.2")
    lab.ok("forget", "edge", "fd01::3")
    lab.write("feed.txt", "10.1.0.4\n")
    lab.ok("reload", "edge")
    assert_verdicts(["10.1.0.3", "fd01::3"], ["10.1.0.2"])
    assert watcher.stdout.readline().split()[1:5] == ["10.1.0.2", "veth0", "drop", "denied"]
    lab.ok("xdp", "detach", "veth0")
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1")


def test_cgroup_filter_of_the_last_release_gains_code_and_keeps_its_bans(lab, last):
    path = lab.cgroup()
    program = Program(lab, cgroup=path).listen(PORT)
    lab.ok("attach", "--cgroup", path, "--name", "web", "--rules", lab.write("rules", "Allow=127.0.0.0/24"), **last)
    lab.ok("deny", "web", "127.0.0.3", **last)
    lab.write("rules", "Allow=127.0.0.0/24\nRate=99/s\nKnockKeyFile=laptop.key\nConnectDeny=127.0.0.5")
    lab.ok("reload", "web")
    lab.ok("knock", "::1", PORT, "--key", "laptop.key")
    assert served("::1") and served("127.0.0.2") and dropped("127.0.0.3") and dropped("127.0.1.1")
    assert program.ask("tcp", "127.0.0.5", 1) == "PermissionError" and lab.status()["problems"] == []


def test_filter_of_the_first_release_is_named_and_left_to_filter(lab, old):
    lab.neighbour()
    lab.serve("--allow", "127.0.0.2", **old)
    lab.ok("xdp", "attach", "veth0", "--deny", "10.1.0.3", **old)
    advice = "web was loaded by another version of alfwrapper; it still filters; restart it"
    assert lab.status()["problems"] == [advice] and f"tcp:[::]:{PORT}" in lab.status()["addresses"]
    assert advice in lab.fails("reload", "web") and advice in lab.fails("deny", "web", "127.0.0.2")
    assert served("127.0.0.2") and dropped("127.0.0.3")
    lab.ok("xdp", "detach", "veth0")


# A later release, as far as its stored numbers go.
LATER = """
import sys
from alfwrapper import cli
from alfwrapper.bpf.kernel_filter import Attachment
from alfwrapper.enforce import metadata
fields = Attachment.fields
if sys.argv[1] == "details":
    metadata._DETAILS_VERSION += 1
else:
    Attachment.fields = lambda self: {**fields(self), "format": self.format + 1}
sys.argv = sys.argv[4:]
sys.exit(cli.main())
"""


@pytest.mark.parametrize(("record", "cause"), [("details", "a later alfwrapper"), ("cgroup", "another version")])
def test_filter_with_a_record_of_a_later_version_is_refused_untouched(lab, record, cause):
    path = lab.cgroup()
    Program(lab, cgroup=path).listen(PORT)
    attach = ("attach", "--cgroup", path, "--name", "web", "--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.ok(*attach, before=[PYTHON, "-c", LATER, record])
    programs = sh(f"bpftool cgroup show {path}")
    lab.write("rules", "Allow=127.0.0.3")
    for words in (("reload", "web"), ("reload", "web", "--force"), ("deny", "web", "127.0.0.2"), attach):
        assert cause in lab.fails(*words), words
        assert served("127.0.0.2") and dropped("127.0.0.3") and sh(f"bpftool cgroup show {path}") == programs
    assert cause in lab.status()["problems"][0]
