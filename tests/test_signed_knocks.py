import errno
import os
import re
import select
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest
from lab import PORT, PYTHON, ROOT, client, dropped, eventually, loopback, served, sh, tap

from alfwrapper.addresses.prefixes import parse_address
from alfwrapper.enforce.keeper import lifetime
from alfwrapper.kernel import diag, sockets
from alfwrapper.knock import keys, token

SPENT = Path("/var/lib/alfwrapper/spent-tokens")
_IP_FREEBIND, _UDP_SEGMENT, _UDP_GRO = 15, 103, 104


def in_syn(source, data):
    with client(source) as sock, pytest.raises(BlockingIOError):
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, 34, 1)
        sock.sendto(data, socket.MSG_FASTOPEN, (loopback(source), PORT))
        sock.recv(1)


def in_datagram(source, data):
    tap(source, udp=True, data=data)


def stamped(key, seconds):
    return token.make(key, PORT, time_ms=int((time.time() + seconds) * 1000))


@pytest.fixture
def key(lab):
    return keys.read(str(lab.key()))


def serve(lab, *rules, listen=PORT):
    return lab.start("run", "--listen", listen, "--name", "web", "--knock-key", "laptop.key", *rules, "--")


@pytest.mark.parametrize("send", [in_syn, in_datagram])
@pytest.mark.parametrize("source", ["127.0.0.2", "2001:db8::2"])
def test_token_opens_once_and_for_its_sender(lab, key, send, source):
    service, signed = serve(lab), token.make(key, PORT)
    assert dropped(source)
    send(source, signed)
    assert served(source)
    for way in (in_syn, in_datagram):
        way("127.0.0.3", signed)
    assert dropped("127.0.0.3") and lab.drops()["replayed"] == 2
    lab.ok("forget", "web", source)
    send(source, signed)
    assert dropped(source) and service.peers() == {source}


def test_token_with_any_bit_changed_is_refused(lab, key):
    serve(lab)
    signed = token.make(key, PORT)
    for bit in range(512):
        in_datagram("127.0.0.2", (int.from_bytes(signed, "big") ^ 1 << bit).to_bytes(64, "big"))
    assert lab.drops() == {"unknown_key": 32, "forged": 448} and dropped("127.0.0.2")
    in_datagram("127.0.0.2", signed)
    assert served("127.0.0.2")


def test_stale_early_and_misdirected_tokens_are_told_apart(lab, key):
    serve(lab)
    watch = lab.spawn("watch", "web")
    watch.stderr.readline()
    for refused in (stamped(key, 130), stamped(key, -130), stamped(key, -100), token.make(key, PORT + 1)):
        in_syn("127.0.0.2", refused)
    in_syn("127.0.0.2", token.make(keys.Key("other", bytes(32)), PORT))
    assert lab.drops() == {"clock_skew": 2, "before_start": 1, "wrong_port": 1, "unknown_key": 1}
    assert "130s behind" in lab.ok("status") and dropped("127.0.0.2")
    assert "clock_skew (key laptop) its clock is 130s ahead" in watch.stdout.readline()
    in_syn("127.0.0.2", stamped(key, 110))
    assert served("127.0.0.2")


def test_slow_clock_gets_in_once_the_filter_is_older_than_the_lag(lab, key):
    serve(lab)
    time.sleep(1.1)
    in_syn("127.0.0.2", stamped(key, -1))
    assert served("127.0.0.2") and dropped("127.0.0.3")


@pytest.mark.parametrize("clock_ahead", [0, 60])
def test_token_is_refused_after_a_restart(lab, key, clock_ahead):
    service = serve(lab)
    signed = stamped(key, clock_ahead)
    in_syn("127.0.0.2", signed)
    assert served("127.0.0.2")
    eventually(lambda: not clock_ahead or signed[48:] in Path("/var/lib/alfwrapper/spent-tokens").read_bytes())
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    service.stop()
    serve(lab)
    in_syn("127.0.0.2", signed)
    assert dropped("127.0.0.2")
    in_syn("127.0.0.2", stamped(key, clock_ahead))
    assert served("127.0.0.2")


def test_stored_files_of_format_1_still_open(lab):
    lab.write("laptop.key", "alfwrapper-key-1 " + bytes(range(32)).hex() + "\n", 0o600)
    key = keys.Key("laptop", bytes(range(32)))
    signed = stamped(key, 60)
    record = signed[48:] + signed[24:32][::-1]
    Path("/var/lib/alfwrapper/spent-tokens").write_bytes(b"alfwrapper-spent-1\n" + record + b"torn")
    serve(lab)
    in_syn("127.0.0.2", signed)
    in_syn("127.0.0.3", stamped(key, 60))
    assert dropped("127.0.0.2") and served("127.0.0.3")


def test_spent_tokens_file_of_a_later_version_is_left_untouched(lab, key):
    lab.callback(SPENT.unlink)
    SPENT.write_bytes(later := b"alfwrapper-spent-2\n" + bytes(range(100)))
    service = serve(lab)
    in_syn("127.0.0.2", stamped(key, 60))
    assert served("127.0.0.2") and dropped("127.0.0.3") and "a later alfwrapper" in service.said()
    select.select([], [], [], 1.2)  # The keeper has had the token by now.
    assert "a later alfwrapper" in str(lab.status()["problems"]) and SPENT.read_bytes() == later


DAMAGE = {
    "header": lambda whole: b"?" + whole[1:],
    "start lost": lambda whole: whole[12:],
    "bytes added": lambda whole: whole[:19] + b"\xff" * 31 + whole[19:],
    "zeros added": lambda whole: whole + bytes(100),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_spent_tokens_file_is_salvaged_and_reported(lab, key, damage):
    signed = stamped(key, 100)
    SPENT.write_bytes(damage(b"alfwrapper-spent-1\n" + signed[48:] + signed[24:32][::-1]))
    for is_first_start in (True, False):
        service = serve(lab)
        in_syn("127.0.0.2", signed)
        in_syn("127.0.0.3", stamped(key, 0.05))
        assert dropped("127.0.0.2") and served("127.0.0.3") and lab.drops()["replayed"] == 1
        assert ("was damaged" in service.said()) == ("was damaged" in str(lab.status()["problems"])) == is_first_start
        service.stop()


@pytest.fixture
def small_disk(lab):
    """The state folder, with room for 128 KiB. Returns a function that fills it."""
    sh(f"mount -t tmpfs -o size=128k,mode=755 tmpfs {SPENT.parent}")
    yield lambda: sh(f"cat /dev/zero >{SPENT.parent}/filler 2>/dev/null || true")
    sh(f"umount -l {SPENT.parent}")


def test_token_is_written_down_on_a_disk_that_fills_up(lab, key, small_disk):
    service, signed = serve(lab), stamped(key, 100)
    small_disk()
    in_syn("127.0.0.2", signed)
    assert served("127.0.0.2")
    eventually(lambda: signed[48:] in SPENT.read_bytes())
    service.stop()
    serve(lab)
    in_syn("127.0.0.2", signed)
    assert dropped("127.0.0.2") and lab.drops()["replayed"] == 1


def test_full_disk_is_reported_until_the_tokens_are_written(lab, key, small_disk):
    small_disk()
    serve(lab)
    in_syn("127.0.0.2", signed := stamped(key, 100))
    assert served("127.0.0.2") and "cannot be written" in str(lab.status()["problems"])
    SPENT.with_name("filler").unlink()
    eventually(lambda: not lab.status()["problems"])
    assert signed[48:] in SPENT.read_bytes()


def test_read_only_state_folder_is_reported_and_stops_nothing(lab, key, small_disk):
    sh(f"mount -o remount,ro {SPENT.parent}")
    serve(lab)
    in_datagram("127.0.0.2", token.make(key, PORT))
    assert served("127.0.0.2") and dropped("127.0.0.3") and "cannot be written" in str(lab.status()["problems"])


def test_listener_on_an_address_that_is_not_up_yet_hears_tokens_later(lab, key):
    listener = lab.enter_context(socket.socket())
    listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
    listener.bind(("10.1.0.1", PORT))
    listener.listen()
    lab.start("run", "--knock-key", "laptop.key", "--", sockets=[listener])
    with lab.neighbour().entered(), client("10.1.0.2", udp=True) as sock:
        sock.sendto(token.make(key, PORT), ("10.1.0.1", PORT))
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.3", to="10.1.0.1")


def test_link_local_listener_keeps_its_scope(lab, key):
    other = lab.neighbour()
    sh("ip address add fe80::1/64 dev veth0 nodad")
    address = ("fe80::1", PORT, 0, socket.if_nametoindex("veth0"))
    listener = lab.enter_context(socket.create_server(address, family=socket.AF_INET6))
    lab.start("run", "--name", "web", "--knock-key", "laptop.key", "--", sockets=[listener])
    assert lab.status()["addresses"] == [f"tcp:[fe80::1%veth0]:{PORT}"]
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    eventually(lambda: not sh("ss -Hlun"))
    lab.ok("reload", "web")
    with other.entered(), client("fd01::2", udp=True) as sock:
        address = ("fe80::1", PORT, 0, socket.if_nametoindex("eth0"))
        sock.sendto(token.make(key, PORT), address)
        with client("fd01::2") as granted, client("fd01::3") as stranger:
            granted.settimeout(5)
            stranger.settimeout(0.1)
            assert (granted.connect_ex(address), stranger.connect_ex(address)) == (0, errno.EAGAIN)


def passed_listener(lab):
    """Through `attach`, so that no cgroup keeps the keeper alive."""
    listener = lab.enter_context(socket.create_server(("127.0.0.1", PORT)))
    lab.ok("attach", "--pid", os.getpid(), "--port", PORT, "--name", "web", "--knock-key", "laptop.key")
    return listener


@pytest.mark.parametrize("restarted", [False, True], ids=["first keeper", "keeper from reload"])
def test_keeper_outlasts_a_paused_listener_and_frees_the_port_when_it_closes(lab, key, restarted):
    listener = passed_listener(lab)
    if restarted:
        os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
        eventually(lambda: not lab.status()["keeper_pid"])
        lab.ok("reload", "web")
    keeper = lab.status()["keeper_pid"]
    listener.shutdown(socket.SHUT_RD)
    time.sleep(1.5)
    listener.listen()
    assert lab.status()["keeper_pid"] == keeper and eventually(lambda: sh("ss -Hlun"))
    in_datagram("127.0.0.2", token.make(key, PORT))
    assert [grant["prefix"] for grant in lab.status()["grants"]] == ["127.0.0.2"]
    listener.close()
    serve(lab)
    in_datagram("127.0.0.3", token.make(key, PORT))
    assert served("127.0.0.3") and dropped("127.0.0.2")


def test_keeper_outlasts_a_socket_dump_that_skips_its_listener(lab, monkeypatch):
    listener = lab.enter_context(socket.create_server(("", PORT)))
    orders = {"fds": {}, "cgroup": None, "watched": [], "cookies": [sockets.cookie(listener)], "slots": [PORT]}
    monkeypatch.setattr(lifetime, "_REST_PER_WORK", 0)
    monkeypatch.setattr(lifetime, "_GRACE", 0.2)
    service, whole_dump, skipped = lifetime.Service({**orders, "token_ports": []}), diag.listeners, [[]]
    assert service.is_at_work()
    monkeypatch.setattr(diag, "listeners", lambda *words: skipped.pop() if skipped else whole_dump(*words))
    time.sleep(0.3)
    assert service.is_at_work() and not skipped
    listener.close()
    eventually(lambda: not service.is_at_work())


def netlink_bytes(pid, during):
    """How much a process reads from the kernel's lists of sockets and interfaces."""
    command = ["strace", "-e", "trace=recvfrom", "-s", "0", "-p", str(pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        assert "attached" in tracer.stderr.readline()
        during()
        time.sleep(1.2)
        tracer.terminate()
        return sum(map(int, re.findall(r"= (\d+)$", tracer.stderr.read(), re.MULTILINE)))


@pytest.mark.parametrize("listen", [("--listen", PORT), ()], ids=["sockets", "whole program"])
def test_keeper_does_not_read_other_programs_sockets_and_interfaces(lab, key, listen):
    for port in range(5000, 5400):
        lab.enter_context(socket.create_server(("127.0.0.1", port)))
    sh("for n in $(seq 30); do echo link add a$n type veth peer b$n; done | ip -batch -")
    script = f"import socket, time; s = {'0' if listen else f'socket.create_server((str(), {PORT}))'}; time.sleep(99)"
    rules = ("--knock-key", "laptop.key", "--interface", "lo")
    lab.spawn("run", *listen, "--name", "web", *rules, "--", PYTHON, "-c", script)
    eventually(lambda: sh("ss -Hlun") and sh(f"ss -Hltn sport = :{PORT}"), timeout=120)
    keeper = eventually(lambda: lab.status()["keeper_pid"])
    assert 0 < netlink_bytes(keeper, lambda: sh("ip link set a1 mtu 1400")) < 10000


def test_keeper_leaves_a_whole_programs_own_udp_port_alone(lab, key):
    script = f"""
import socket, time
listeners = [socket.create_server(("127.0.0.1", port)) for port in ({PORT}, 5353)]
time.sleep(1.5)
while True:
    with socket.socket(type=socket.SOCK_DGRAM) as own:
        own.bind(("127.0.0.1", 5353))
        print("bound", flush=True)
        input()
    input()
"""
    process = lab.spawn("run", "--knock-key", "laptop.key", "--", PYTHON, "-c", script, stdin=subprocess.PIPE)
    assert process.stdout.readline() == "bound\n"
    eventually(lambda: f":{PORT}" in sh("ss -Hlun"))
    print(file=process.stdin, flush=True)
    time.sleep(4)
    assert ":5353" not in sh("ss -Hlun")
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "bound\n"


MERGING = f"""
import os, socket
sock = socket.socket(fileno=3) if "LISTEN_FDS" in os.environ else socket.socket(type=socket.SOCK_DGRAM)
if not sock.getsockname()[1]:
    sock.bind(("127.0.0.1", {PORT}))
sock.setsockopt(socket.IPPROTO_UDP, {_UDP_GRO}, 1)
print("ready", flush=True)
while True:
    print(sock.recv(65536).hex(), flush=True)
"""
on_socket_and_cgroup = pytest.mark.parametrize(
    "listen", [("--listen", f"udp:127.0.0.1:{PORT}"), ()], ids=["socket", "cgroup"]
)


def merging_program(lab, *words):
    process = lab.spawn("run", "--name", "web", *words, "--", PYTHON, "-c", MERGING)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return lambda: bytes.fromhex(process.stdout.readline())


def in_batch(source, datagrams):
    """Over loopback they stay one packet, as if a network card had merged them."""
    with client(source, udp=True) as sock:
        size = [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", len(datagrams[0])))]
        sock.sendmsg([b"".join(datagrams)], size, 0, ("127.0.0.1", PORT))


@on_socket_and_cgroup
def test_token_among_merged_datagrams_never_reaches_the_program(lab, key, listen):
    received = merging_program(lab, *listen, "--knock-key", "laptop.key", "--allow", "127.0.0.0/24")
    shapes = [(64, 0, 4), (64, 2, 2), (64, 4, 0), (64, 63, 0), (100, 3, 0)]  # A size, and how many before and after.
    for number, (size, before, after) in enumerate(shapes):
        in_batch(f"127.0.0.{number + 2}", [bytes(size)] * before + [token.make(key, PORT)] + [bytes(size)] * after)
    in_batch("127.0.0.2", [b"x" * 64] * 5)
    assert received() == b"x" * 320 and lab.status()["granted"] == len(shapes)


@on_socket_and_cgroup
def test_rate_counts_each_of_merged_datagrams(lab, listen):
    received = merging_program(lab, *listen, "--rate", "10/h")
    for size in (4, 4, 4, 64):
        in_batch("127.0.0.2", [b"a"] * size)
    in_batch("127.0.0.3", [b"b"] * 10)
    assert [received() for _ in range(3)] == [b"a" * 4, b"a" * 4, b"b" * 10]


def test_syn_way_needs_no_keeper(lab, key):
    serve(lab)
    os.kill(lab.status()["keeper_pid"], signal.SIGKILL)
    eventually(lambda: not sh("ss -Hlun"))
    assert dropped("127.0.0.1")
    lab.ok("knock", "127.0.0.1", PORT, "--key", "laptop.key")


def test_token_can_name_the_address_to_admit(lab, key):
    serve(lab)
    for admitted in ("127.0.0.9", "2001:db8::9"):
        in_datagram("127.0.0.2", token.make(key, PORT, parse_address(admitted)))
        assert served(admitted) and dropped("127.0.0.2")


@pytest.mark.parametrize("rules", [("--allow", "localhost"), ("--dry-run", "--deny", "localhost")])
def test_token_never_reaches_the_program(lab, key, rules):
    service = lab.serve("--knock-key", "laptop.key", *rules)
    for send in (in_syn, in_datagram):
        send("127.0.0.2", token.make(key, PORT))
    assert served("127.0.0.3") and served("127.0.0.3", udp=True) and service.peers() == {"127.0.0.3"}


def test_udp_traffic_keeps_a_grant_alive(lab, key):
    serve(lab, "--knock-open", "2s", listen=f"udp:{PORT}")
    lab.ok("knock", "::1", PORT, "--key", "laptop.key", "--udp")
    for _ in range(15):
        assert served("::1", udp=True)
        time.sleep(0.2)
    time.sleep(2)
    assert dropped("::1", udp=True)


def test_removing_a_key_revokes_it_and_its_grants(lab, key):
    phone = keys.read(str(lab.key("phone")))
    both = "KnockKeyFile=laptop.key\nKnockKeyFile=phone.key\n"
    lab.serve("--rules", lab.write("rules", both))
    in_syn("127.0.0.2", token.make(key, PORT))
    in_syn("127.0.0.3", token.make(phone, PORT))
    assert [grant["by"] for grant in lab.status()["grants"]] == ["key laptop", "key phone"]
    lab.write("rules", "KnockKeyFile=phone.key\n")
    lab.ok("reload", "web")
    in_syn("127.0.0.4", token.make(key, PORT))
    assert dropped("127.0.0.2") and dropped("127.0.0.4") and served("127.0.0.3")
    lab.write("rules", both)
    lab.ok("reload", "web")
    assert dropped("127.0.0.2")


def test_busy_token_port_is_an_error(lab, key):
    with socket.socket(type=socket.SOCK_DGRAM) as other:
        other.bind(("0.0.0.0", PORT))
        assert "signed knocks also arrive" in lab.fails(
            "run", "--listen", PORT, "--knock-key", "laptop.key", "--", "id"
        )


def test_keygen_is_private_and_never_overwrites(lab):
    path = lab.key()
    before = path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600 and before != lab.key("other").read_text()
    assert "never overwritten" in lab.fails("keygen", path) and path.read_text() == before
    path.chmod(0o640)
    assert "chmod 600" in lab.fails("check", "--knock-key", path)
    for text, cause in ((before.replace("key-1", "key-2"), "upgrade"), (before[:-3], "damaged"), ("", "not a key")):
        assert cause in lab.fails("check", "--knock-key", lab.write("bad.key", text, 0o600))


def test_client_relays_and_tries_each_address_of_a_name(lab, key):
    serve(lab, listen=f"127.0.0.1:{PORT}")
    hosts = lab.write("hosts", "::1 server.test\n127.0.0.1 server.test\n")
    before = ["unshare", "-m", "sh", "-ec", f'mount --bind {hosts} /etc/hosts; exec "$@"', "sh"]
    relay = lab.spawn(
        "knock", "server.test", PORT, "--key", "laptop.key", "--connect", before=before, stdin=subprocess.PIPE
    )
    assert relay.communicate("there and back", timeout=60) == ("there and back", "") and relay.returncode == 0


def test_client_retries_a_lost_knock(lab, key):
    serve(lab)
    sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'")
    sh(f"nft add rule ip t c th dport {PORT} limit rate 1/hour burst 7 packets counter drop")
    lab.ok("knock", "127.0.0.1", PORT, "--key", "laptop.key")
    assert "packets 7 " in sh("nft list ruleset")


def test_protocol_pages_vectors_are_what_the_client_sends():
    page = (ROOT / "docs/programming.md").read_text()
    vectors = re.findall(r"admit +(\S+)\n +token +([0-9a-f\s]{128,}?)\n\n", page)
    key = keys.Key("", bytes(range(32)))
    assert len(vectors) == 3 and f"{key.id:08x}" in page
    for admit, expected in vectors:
        address = None if admit == "none" else parse_address(admit)
        assert token.make(key, 22, address, 1_800_000_000_000, bytes(range(0xA0, 0xAC))) == bytes.fromhex(expected)


def test_errors_show_no_secret(lab, key):
    for flag in ("--rules", "--allow-file"):
        assert "this is a key file" in lab.fails("check", flag, "laptop.key")
    for line in ("Knock=17017,91OO", "Knock 17017,9100"):
        assert "17017" not in lab.fails("check", "--rules", lab.write("rules", line))
