import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from lab import PORT, PYTHON, ROOT, client, dropped, eventually, loopback, served, sh, tap

from alfwrapper.knock import keys, token
from alfwrapper.parsing.prefixes import parse_address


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


@pytest.mark.parametrize("rules", [("--allow", "any"), ("--dry-run", "--deny", "localhost")])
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


def test_client_imports_nothing_that_needs_linux(lab, key):
    serve(lab)
    missing = "ctypes fcntl pwd grp mmap resource alfwrapper.kernel alfwrapper.compiler"
    script = f"import sys; sys.modules.update(dict.fromkeys('{missing}'.split())); sys.platform = 'other'\n"
    script += "from alfwrapper.cli import main; sys.exit(main())"
    assert lab.popen([PYTHON, "-c", script, "knock", "::1", PORT, "--key", "laptop.key"]).wait() == 0


def test_protocol_pages_vectors_are_what_the_client_sends():
    page = (ROOT / "docs/protocol.md").read_text()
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
