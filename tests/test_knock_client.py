"""The knock client: names with several addresses, and laptops that do not run Linux."""

import os
import socket
import struct
import subprocess

import pytest
from lab import PORT, PYTHON, ROOT, dropped, served, sh

V4, V6 = "127.0.0.1", "::1"
KEY = ("--key", "laptop.key")
KINDS = {
    "key": (("--knock-key", "laptop.key"), KEY),
    "sequence": (("--knock", "7000,9000:udp,8000"), ("--sequence", "7000,9000:udp,8000")),
    "source ports": (("--knock-source-ports", "7000,9000,8000"), ("--source-ports", "7000,9000,8000")),
}
on_each_laptop = pytest.mark.parametrize("system", ["win32", "darwin"])


def serve(lab, *rules, listen=PORT):
    lab.key()
    return lab.start("run", "--listen", listen, "--name", "web", *(rules or KINDS["key"][0]), "--")


def knock_by_name(lab, *words, addresses=(V6, V4)):
    hosts = lab.write("hosts", "".join(f"{address} server.test\n" for address in addresses))
    before = ["unshare", "-m", "sh", "-ec", f'mount --bind {hosts} /etc/hosts; exec "$@"', "sh"]
    done = lab.run("knock", "server.test", PORT, *words, before=before)
    assert done.returncode == 0, done.stderr
    return {line.removesuffix(f" port {PORT} is open") for line in done.stdout.splitlines()}, done.stderr


def on_input(family, rule):
    sh(f"nft 'add table {family} t; add chain {family} t c {{ type filter hook input priority 0; }}'")
    sh(f"nft add rule {family} t c {rule}")


@pytest.mark.parametrize(("rules", "words"), KINDS.values(), ids=KINDS)
def test_name_is_opened_in_both_families(lab, rules, words):
    serve(lab, *rules)
    assert dropped(V4) and dropped(V6)
    assert knock_by_name(lab, *words) == ({V4, V6}, "")
    assert served(V4) and served(V6) and dropped("127.0.0.2")


@pytest.mark.parametrize(("flag", "opened", "closed"), [("-4", V4, V6), ("-6", V6, V4)])
def test_family_flag_opens_that_family_alone(lab, flag, opened, closed):
    serve(lab)
    assert knock_by_name(lab, *KEY, flag) == ({opened}, "")
    assert served(opened) and dropped(closed)


def test_second_family_is_opened_although_its_first_knocks_are_lost(lab):
    serve(lab)
    on_input("ip", f"th dport {PORT} limit rate 1/hour burst 6 packets counter drop")
    assert knock_by_name(lab, *KEY) == ({V4, V6}, "")
    assert "packets 6 " in sh("nft list ruleset")


@pytest.mark.parametrize(("family", "silent", "opened"), [("ip6", V6, V4), ("ip", V4, V6)])
def test_silent_address_is_named_without_waiting_for_the_timeout(lab, family, silent, opened):
    serve(lab)
    on_input(family, "drop")
    warning = f"alfwrapper: warning: {silent} port {PORT} did not open; connect to {opened}\n"
    assert knock_by_name(lab, *KEY, "--timeout", "1h") == ({opened}, warning)
    assert served(opened)


def test_address_that_ssh_would_pass_over_at_once_is_no_failure(lab):
    serve(lab, listen=f"{V4}:{PORT}")
    assert knock_by_name(lab, *KEY, addresses=(V6, "3fff::1", V4)) == ({V4}, "")


def test_each_family_can_have_its_address_signed(lab):
    serve(lab)
    opened, said = knock_by_name(lab, *KEY, "--admit", V4)
    assert opened == {V4} and "--admit once for each address family" in said and dropped(V6)
    assert knock_by_name(lab, *KEY, "--admit", V4, "--admit", V6) == ({V4, V6}, "")


def test_refusal_after_a_lost_knock_is_not_final(lab):
    serve(lab)
    on_input("ip", f"th dport {PORT} limit rate 1/hour burst 3 packets counter reject")
    assert "is open" in lab.ok("knock", V4, PORT, *KEY)
    assert "packets 3 " in sh("nft list ruleset")


def laptop(lab, system, *words, env=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lab.popen(
        [PYTHON, ROOT / "tests/as_laptop.py", system, *words], {"HOME": str(lab.folder), **dict(env)}, **pipes
    )


def on_laptop(*how, **more):
    process = laptop(*how, **more)
    return (*process.communicate(timeout=60), process.returncode)


@on_each_laptop
def test_laptop_shows_help_and_names_the_verbs_that_need_linux(lab, system):
    for words in (["--help"], ["knock", "--help"], ["keygen", "--help"], ["help", "knock"]):
        out, said, status = on_laptop(lab, system, *words)
        assert "usage: alfwrapper" in out and (said, status) == ("", 0)
    for words in (["status"], ["protect", "--help"], ["filter.c", "program"]):
        out, said, status = on_laptop(lab, system, *words)
        assert "needs Linux" in said and (out, said.count("\n"), status) == ("", 1, 2)


@on_each_laptop
@pytest.mark.parametrize(("rules", "words"), KINDS.values(), ids=KINDS)
def test_laptop_makes_a_key_and_knocks(lab, system, rules, words):
    assert on_laptop(lab, system, "keygen", "laptop.key")[1:] == ("", 0)
    lab.start("run", "--listen", PORT, *rules, "--")
    assert dropped(V6)
    assert on_laptop(lab, system, "knock", V6, PORT, *words) == (f"{V6} port {PORT} is open\n", "", 0)
    assert served(V6) and dropped(V4)


@on_each_laptop
def test_laptop_relays_every_byte_with_a_key_under_a_tilde(lab, system):
    assert on_laptop(lab, system, "keygen", "~/.ssh/laptop.key")[1:] == ("", 0)
    lab.start("run", "--listen", PORT, "--knock-key", ".ssh/laptop.key", "--")
    relay = laptop(lab, system, "knock", V4, PORT, "--key", "~/.ssh/laptop.key", "--connect")
    for data in (b"SSH-2.0-test\r\n", bytes(range(256)) * 16):  # Each answer must come before more is sent.
        os.write(relay.stdin.fileno(), data)
        assert relay.stdout.buffer.read(len(data)) == data
    assert relay.communicate(timeout=60) == ("", "") and relay.returncode == 0


@pytest.mark.parametrize("is_reset", [False, True], ids=["closed", "reset"])
def test_relay_ends_with_the_server_while_its_input_is_open(lab, is_reset):
    listener = lab.enter_context(socket.create_server((V4, PORT)))
    listener.settimeout(60)
    relay = laptop(lab, "win32", "knock", V4, PORT, "--sequence", "7000", "--connect")
    with listener.accept()[0] as connection:
        connection.sendall(b"hello\n")
        assert relay.stdout.readline() == "hello\n"
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
    lost = f"alfwrapper: the connection to {V4} was lost: Connection reset by peer\n"
    assert (relay.wait(60), relay.stderr.read()) == ((2, lost) if is_reset else (0, ""))


def test_laptop_is_told_that_its_token_needs_udp(lab):
    serve(lab)
    on_input("ip", f"udp dport {PORT} drop")
    assert (
        f"UDP port {PORT} reaches the server" in on_laptop(lab, "darwin", "knock", V4, PORT, *KEY, "--timeout", "1s")[1]
    )
    sh("nft flush ruleset")
    assert on_laptop(lab, "darwin", "knock", V4, PORT, *KEY)[1:] == ("", 0)


def test_key_whose_name_the_code_page_lacks_is_still_reported(lab):
    out, said, status = on_laptop(lab, "win32", "keygen", "ключ.key", env={"PYTHONIOENCODING": "cp1252"})
    assert out.startswith("wrote the key") and (said, status) == ("", 0) and (lab.folder / "ключ.key").exists()
