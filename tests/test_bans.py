"""Tags, kept entries, lists of bans, and fail2ban."""

import contextlib
import json
import os
import select
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lab import PORT, PYTHON, connect, dropped, echoes, eventually, served, sh

from alfwrapper.addresses.prefixes import Prefix, parse_prefix
from alfwrapper.bpf import layouts
from alfwrapper.bpf.kernel_filter import now
from alfwrapper.control import carried_bans
from alfwrapper.control.entries import change_entries
from alfwrapper.control.protect import kept_entries
from alfwrapper.enforce import live, running
from alfwrapper.enforce.stored import database, kept, ledger
from alfwrapper.enforce.stored.claims import PERMANENT, Claim
from alfwrapper.errors import Error
from alfwrapper.kernel import bpf
from alfwrapper.rules.model import ALLOW, DENY, NOT_LISTED

STORE = Path("/var/lib/alfwrapper/kept-entries.sqlite")
IPPROTO_MPTCP = 262
HOUR = 3600 * 10**9
BANNED, OTHER, INNOCENT = "127.0.0.2", "127.0.0.3", "127.0.0.9"


@pytest.fixture(autouse=True)
def empty_store(public_copy):
    yield
    STORE.unlink(missing_ok=True)


def restart(lab, service, *rules, **how):
    service.stop()
    return lab.serve(*(rules or ("--allow", "any")), **how)


def hours_left(lab, name="web", **how):
    rows = lab.status(name, **how)["live"]
    return {row["prefix"]: row["seconds_left"] and round(row["seconds_left"] / 3600) for row in rows}


def edit_store(statement):
    with contextlib.closing(sqlite3.connect(STORE)) as store, store:
        store.execute(statement)


def test_entry_lasts_until_every_tag_has_released_it(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--tag", "long", "--for", "9h")
    lab.ok("deny", "web", BANNED, "--tag", 'it\'s "short"', "--for", "1h")
    lab.ok("deny", "web", BANNED, "--for", "2h")
    lab.ok("deny", "web", BANNED, "--tag", "expired", "--for", "1ms")
    assert "no live entry with the tag expired" in lab.run("forget", "web", BANNED, "--tag", "expired").stderr
    for release, left in ((("--tag", "long"), 2), (("--timed-deny",), 1), (("--timed-deny",), 1)):
        lab.ok("forget", "web", BANNED, *release)
        assert hours_left(lab) == {BANNED: left} and dropped(BANNED)
    lab.ok("forget", "web", BANNED, "--tag", 'it\'s "short"')
    assert served(BANNED) and live.stamp(running.find("web").loaded) == live.EMPTY


def test_status_shows_tags_and_a_plain_forget_removes_them_all(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--tag", "b", "--keep")
    lab.ok("deny", "web", BANNED, OTHER, "--tag", "a", "--no-keep")
    lab.ok("reload", "web")
    assert [(row["tags"], row["keep"]) for row in lab.status()["live"]] == [(["a", "b"], True), (["a"], False)]
    lab.ok("forget", "web", BANNED)
    assert served(BANNED) and dropped(OTHER)


def test_deny_is_kept_by_default_and_allow_is_not(lab):
    service = lab.serve("--allow", "127.0.0.0/24")
    assert lab.run("deny", "web", BANNED).stderr == ""
    lab.ok("deny", "web", OTHER, "--no-keep")
    lab.ok("allow", "web", "127.0.1.1")
    assert "not allowed with" in lab.fails("deny", "web", INNOCENT, "--keep", "--no-keep")
    restart(lab, service, "--allow", "127.0.0.0/24")
    assert dropped(BANNED) and served(OTHER) and dropped("127.0.1.1") and served(INNOCENT)


def test_banned_client_that_was_queued_before_the_filter_is_not_served(lab):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED)
    service.stop()
    with socket.create_server(("127.0.0.1", PORT)) as listener, connect(BANNED), connect(INNOCENT) as waiting:
        service = lab.start("run", "--name", "web", "--allow", "any", "--", sockets=[listener])
        assert echoes(waiting) and service.peers() == {INNOCENT}


def test_ban_that_is_not_kept_outlasts_only_a_restart_that_we_make(lab):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, OTHER, "--no-keep", "--tag", "jail", "--for", "5h")
    lab.ok("deny", "web", OTHER, "--tag", "jail", "--for", "2h")
    with carried_bans.across_restart("web"):
        service = restart(lab, service)
        assert dropped(BANNED) and served(INNOCENT)
    assert hours_left(lab) == {BANNED: 5, OTHER: 5}
    assert [(row["tags"], row["keep"]) for row in lab.status()["live"]] == [(["jail"], False), (["jail"], True)]
    restart(lab, service)
    assert hours_left(lab) == {OTHER: 2} and served(BANNED)


def test_forget_all_releases_one_tag_also_while_stopped(lab):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, OTHER, "--tag", "a")
    lab.ok("deny", "web", OTHER, "--tag", "b")
    lab.ok("deny", "web", "127.0.0.4")
    for words in (("--all",), ("--all", "--tag", "a", BANNED), ("--tag", "a")):
        lab.fails("forget", "web", *words)
    lab.ok("forget", "web", "--all", "--tag", "a")
    assert served(BANNED) and dropped(OTHER)
    service.stop()
    lab.ok("forget", "web", "--all", "--tag", "b")
    lab.serve("--allow", "any")
    assert served(OTHER) and dropped("127.0.0.4")


def test_entries_of_a_namespace_that_ended_with_an_earlier_boot_are_removed(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED)
    edit_store("UPDATE filters SET namespace = 'unnamed earlier 1'")
    lab.ok("deny", "web", OTHER, INNOCENT)
    with contextlib.closing(sqlite3.connect(STORE)) as store:
        assert store.execute("SELECT count(*), count(DISTINCT filter) FROM claims").fetchall() == [(2, 1)]


def test_kept_entries_return_with_their_tags_and_times(lab):
    service = lab.serve("--allow", "127.0.0.0/24")
    lab.ok("deny", "web", BANNED, "--keep", "--tag", "long", "--for", "9h")
    lab.ok("deny", "web", BANNED, "--keep", "--tag", "short", "--for", "3h")
    lab.ok("deny", "web", BANNED, OTHER, "--no-keep")
    lab.ok("allow", "web", "2001:db8::/64", "--keep")
    service = restart(lab, service, "--allow", "127.0.0.0/24")
    assert dropped(BANNED) and served(OTHER) and served("2001:db8::1")
    assert hours_left(lab) == {BANNED: 9, "2001:db8::/64": None}
    lab.ok("forget", "web", BANNED, "--tag", "long")
    lab.ok("forget", "web", "2001:db8::/64")
    assert hours_left(lab) == {BANNED: 3}
    restart(lab, service)
    assert hours_left(lab) == {BANNED: 3}


@pytest.mark.parametrize(("hours_later", "left"), [(2, {BANNED: 7}), (-1000, {BANNED: 9, OTHER: 1})])
def test_time_passes_while_stopped_and_a_wrong_clock_never_lengthens_an_entry(lab, hours_later, left):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--keep", "--for", "9h")
    lab.ok("deny", "web", OTHER, "--keep", "--for", "1h")
    edit_store(f"UPDATE claims SET made = made - {hours_later * HOUR}, expires = expires - {hours_later * HOUR}")
    restart(lab, service)
    assert hours_left(lab) == left


def test_kept_entries_of_a_stopped_filter_can_be_changed(lab):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--keep", "--tag", "jail")
    service.stop()
    done = lab.run("forget", "web", BANNED, "--tag", "jail")
    assert done.returncode == 0 and "web is not running" in done.stderr
    lab.ok("deny", "web", OTHER, "--kill")
    assert "no such filter" in lab.fails("deny", "web", INNOCENT, "--no-keep")
    assert "no such filter" in lab.fails("deny", "wbe", INNOCENT, "--keep")
    assert "lock out" in lab.fails("deny", "web", INNOCENT, "--keep", env={"SSH_CONNECTION": f"{INNOCENT} 1 ::1 22"})
    lab.serve("--allow", "any")
    assert served(BANNED) and dropped(OTHER) and served(INNOCENT)


def test_kept_entries_go_to_no_other_name_namespace_or_user(lab):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--keep")
    service.stop()
    lab.serve("--allow", "any", name="other", port=8081)
    lab.serve("--allow", "any", port=8082, user=1234, caps=["bpf"])
    assert served(BANNED, 8081) and served(BANNED, 8082)
    assert "run this as that user" in lab.fails("deny", "1234/web", BANNED, "--keep")
    assert "cannot be kept" in lab.run("deny", "1234/web", OTHER).stderr and dropped(OTHER, 8082)
    with lab.namespace().entered():
        lab.serve("--allow", "any")
        assert served(BANNED)
    lab.serve("--allow", "any")
    assert dropped(BANNED) and served(INNOCENT)


def test_user_keeps_entries_and_tags_beside_roots_changes(lab):
    user = {"user": 1234, "caps": ["bpf", "sys_admin"]}
    service = lab.serve("--allow", "any", **user)
    lab.ok("deny", "web", BANNED, OTHER, "--keep", "--tag", "mine", "--for", "1h", **user)
    lab.ok("deny", "1234/web", BANNED, "--for", "5h")
    lab.ok("forget", "web", BANNED, "--tag", "mine", **user)
    assert hours_left(lab, **user) == {BANNED: 5, OTHER: 1}
    restart(lab, service, **user, env={"STATE_DIRECTORY": str(lab.folder / "state/service")})
    assert served(BANNED) and dropped(OTHER)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: STORE.write_text("<html>" * 100),
        lambda: os.truncate(STORE, 5000),
        lambda: edit_store("UPDATE claims SET target = x'09'"),
        lambda: edit_store("PRAGMA user_version = 3"),
    ],
    ids=["text", "cut", "row", "newer"],
)
def test_damaged_store_is_reported_and_stops_neither_the_service_nor_a_ban(lab, damage):
    service = lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--keep")
    damage()
    assert f"kept entries: {STORE}" in restart(lab, service).said()
    assert any(
        str(STORE) in problem for problem in json.loads(lab.run("status", "--json").stdout)["filters"][0]["problems"]
    )
    lab.ok("deny", "web", OTHER)
    assert dropped(OTHER) and served(INNOCENT)
    lab.ok("forget", "web", OTHER)
    assert served(OTHER)


def test_keep_that_cannot_be_stored_changes_nothing(lab):
    lab.serve("--allow", "any")
    STORE.write_text("<html>" * 100)
    assert "move the file away" in lab.fails("deny", "web", BANNED, "--keep")
    assert served(BANNED)


def test_full_disk_refuses_to_keep_but_lets_a_ban_be_lifted(lab):
    lab.serve("--allow", "any")
    sh(f"mount -t tmpfs -o size=256k,mode=755 tmpfs {STORE.parent}")
    lab.callback(sh, f"umount {STORE.parent}")
    lab.ok("deny", "web", BANNED, "--keep")
    sh(f"cat /dev/zero >{STORE.parent}/filler 2>/dev/null || true")
    assert "free space" in lab.fails("deny", "web", OTHER, "--keep") and served(OTHER) and dropped(BANNED)
    done = lab.run("deny", "web", OTHER)
    assert done.returncode == 0 and "in force, but cannot be kept" in done.stderr and dropped(OTHER)
    assert "a kept entry may return" in lab.run("forget", "web", BANNED).stderr and served(BANNED)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE entries SET claims = 'x'",
        "UPDATE entries SET claims = '[[2, null]]', until = 'soon'",
        "UPDATE entries SET target = x'09'",
        "UPDATE entries SET target = 7, until = 1",
        "UPDATE ledgers SET prefixes = NULL",
        "DELETE FROM entries",
        "DROP TABLE ledgers",
    ],
)
def test_damaged_ledger_is_rebuilt_from_the_kernel(lab, damage):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--tag", "jail", "--for", "5h")
    edit_store(damage)
    assert hours_left(lab) == {BANNED: 5}
    lab.ok("deny", "web", BANNED, OTHER, "--for", "1h")
    assert dropped(BANNED) and dropped(OTHER) and served(INNOCENT) and hours_left(lab) == {BANNED: 5, OTHER: 1}
    edit_store("DELETE FROM entries")
    lab.ok("forget", "web", OTHER)
    assert served(OTHER) and dropped(BANNED)


@pytest.mark.parametrize("folder", ["/run/alfwrapper", "/var/lib/alfwrapper"])
@pytest.mark.parametrize("limit", ["size=256k", "nr_inodes=1", "ro"])
def test_bans_are_given_and_lifted_when_nothing_can_be_written(lab, folder, limit):
    lab.serve("--allow", "any")
    sh(f"mount -t tmpfs -o {limit},mode=755 tmpfs {folder}")
    lab.callback(sh, f"umount {folder}")
    sh(f"(cat /dev/zero >{folder}/filler) 2>/dev/null || true")
    lab.ok("deny", "web", BANNED, OTHER, "--for", "1h")
    lab.ok("forget", "web", OTHER)
    assert dropped(BANNED) and served(OTHER) and hours_left(lab) == {BANNED: 1}


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [(("--for", "1h"), ("--for", "10min"), 1), ((), ("--for", "2h"), 2), ((), (), None)],
    ids=["under a timed ban", "under a permanent ban", "both permanent"],
)
def test_ban_that_could_not_be_recorded_is_not_lifted_with_anothers_tag(lab, first, second, left):
    lab.serve("--allow", "any")
    sh(f"mount -t tmpfs -o size=256k,mode=755 tmpfs {STORE.parent}")
    lab.callback(sh, f"umount {STORE.parent}")
    lab.ok("deny", "web", BANNED, OTHER, "--tag", "one", *first)
    sh(f"cat /dev/zero >{STORE.parent}/filler 2>/dev/null || true")
    assert "without its tag" in lab.run("deny", "web", BANNED, "--tag", "two", *second).stderr
    lab.ok("forget", "web", BANNED, "--tag", "three")
    assert hours_left(lab)[BANNED] == (1 if first else None)
    lab.ok("forget", "web", BANNED, OTHER, "--tag", "one")
    assert dropped(BANNED) and served(OTHER) and hours_left(lab) == {BANNED: left}


def test_tags_and_kept_entries_of_the_last_release_open_whole(lab, last_release):
    old = {"env": {"PYTHONPATH": str(last_release)}}
    service = lab.serve("--allow", "any", **old)
    lab.ok("deny", "web", BANNED, "--tag", "kept", "--keep", "--for", "2h", **old)
    lab.ok("deny", "web", BANNED, OTHER, "--tag", "passing", "--for", "5h", **old)
    expected = [(["kept", "passing"], True), (["passing"], False)]
    assert [(row["tags"], row["keep"]) for row in lab.status()["live"]] == expected
    lab.ok("forget", "web", BANNED, "--tag", "passing")
    assert hours_left(lab) == {BANNED: 2, OTHER: 5} and lab.status()["live"][1]["tags"] == ["passing"]
    restart(lab, service)
    assert hours_left(lab) == {BANNED: 2} and dropped(BANNED) and served(OTHER)


def test_database_of_a_later_version_is_left_untouched(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", BANNED, "--keep")
    edit_store("PRAGMA user_version = 3")
    before = STORE.read_bytes()
    assert "a later alfwrapper wrote this" in lab.fails("deny", "web", OTHER, "--keep")
    assert "without its tag" in lab.run("deny", "web", OTHER, "--tag", "jail").stderr
    assert dropped(OTHER) and served(INNOCENT) and STORE.read_bytes() == before


def test_filter_of_the_last_release_takes_tags_beside_that_releases_changes(lab, last_release):
    old = {"env": {"PYTHONPATH": str(last_release)}}
    service = lab.serve("--allow", "any", **old)
    lab.ok("deny", "web", BANNED, "--for", "2h", **old)
    lab.ok("deny", "web", BANNED, OTHER, "--tag", "jail", "--for", "5h", "--keep")
    lab.ok("deny", "web", "127.0.0.4", **old)
    lab.ok("forget", "web", BANNED, "--tag", "jail")
    assert hours_left(lab) == {BANNED: 2, OTHER: 5, "127.0.0.4": None}
    restart(lab, service)
    assert dropped(OTHER) and served(BANNED)


def test_from_reads_a_file_or_standard_input_and_a_bad_line_changes_nothing(lab):
    lab.serve("--allow", "any")
    many = "".join(f"127.1.{n >> 8}.{n & 255}\n" for n in range(3000))
    assert "bad.txt:3001" in lab.fails("deny", "web", "--from", lab.write("bad.txt", many + "127.0.0.1/33\n"))
    assert served("127.1.0.1")
    lab.ok("deny", "web", "--from", lab.write("bans.txt", f"# bans\n{many}2001:db8::/64\n"), "--tag", "feed")
    assert dropped("127.1.11.183") and dropped("2001:db8::7") and served("127.1.11.184")
    with lab.write("some.txt", many).open() as file:
        lab.ok("forget", "web", "--from", "-", "--tag", "feed", stdin=file)
    lab.ok("forget", "web", "--from", "-")
    assert hours_left(lab) == {"2001:db8::/64": None}
    assert len(lab.run("forget", "web", "--from", "some.txt").stderr.splitlines()) == 11


def test_full_filter_refuses_more_makes_room_from_expired_entries_and_is_never_read_whole(lab, monkeypatch):
    lab.serve("--allow", "127.0.0.0/8", "--knock-source-ports", "7000")
    filters = [running.find("web")]
    hosts = [Prefix(4, 0x7F100000 + number, 32) for number in range(layouts.MAX_LIVE + 1)]
    change_entries(filters, hosts[:-201], DENY, HOUR)
    change_entries(filters, hosts[-201:-1], DENY, 10**9)
    eventually(lambda: not dropped(str(hosts[-2])))
    items, large = bpf.Map.items, {filters[0].loaded[role].id for role in ("live", "grants")}
    monkeypatch.setattr(bpf.Map, "items", lambda self: pytest.fail("read whole") if self.id in large else items(self))
    monkeypatch.setenv("SSH_CONNECTION", f"{INNOCENT} 1 127.0.0.1 {PORT}")
    others = [Prefix(4, 0x7F200000 + number, 32) for number in range(201)]
    with pytest.raises(Error, match="holds 65536 live entries"):
        change_entries(filters, others, DENY)
    assert served(str(others[0]))
    change_entries(filters, others[:200], DENY, kill=True)
    change_entries(filters, hosts[:1], NOT_LISTED)
    assert dropped(str(others[199])) and dropped(str(hosts[1])) and served(str(hosts[0]))


def test_nesting_is_limited_when_the_outer_entry_comes_last(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", *(f"127.1.0.0/{length}" for length in range(21, 29)), "--for", "1h")
    lab.ok("deny", "web", "127.2.0.0/16", "--for", "1h")
    for refused in ("127.1.0.0/16", "127.1.0.1"):
        assert "at most 8" in lab.fails("deny", "web", refused, "--for", "1h")
    assert served("127.1.99.1") and dropped("127.2.0.1")


def test_kernel_has_the_longest_claim_after_any_changes(lab):
    lab.serve("--allow", "any")
    filters = [running.find("web")]
    prefixes = [parse_prefix(text)[0] for text in ("127.0.0.0/24", "127.0.0.0", "2001:db8::/64")]
    change = st.tuples(
        st.sampled_from(prefixes),
        st.sampled_from([ALLOW, DENY, NOT_LISTED]),
        st.sampled_from(["", "a", "b"]),
        st.sampled_from([1, 2, 3]),
        st.booleans(),
    )

    @settings(max_examples=25)
    @given(st.lists(change, min_size=4, max_size=10))
    def check(changes):
        change_entries(filters, prefixes, NOT_LISTED)
        model = set()
        for prefix, listing, tag, hours, is_stale in changes:
            if is_stale and model:
                live.set_stamp(filters[0].loaded, live.UNRECORDED)
            is_refused = listing == ALLOW and any(claim[:2] == (prefix, DENY) for claim in model)
            with pytest.raises(Error) if is_refused else contextlib.nullcontext():
                change_entries(filters, [prefix], listing, hours * HOUR, tag=tag)
            if listing == NOT_LISTED:
                model = {claim for claim in model if claim[0] != prefix or tag not in ("", claim[2])}
            elif not is_refused:
                model.add((prefix, listing, tag, hours))
            entries = live.read(filters[0].loaded)
            for each in prefixes:
                left = [max(0, round((until - now()) / HOUR)) for until in entries.get(each, live.Entry())]
                assert left == [
                    max((c[3] for c in model if c[:2] == (each, side)), default=0) for side in (ALLOW, DENY)
                ]

    check()


def test_xdp_keeps_ports_and_prefixes(lab):
    other = lab.neighbour()
    for name, port in (("web", PORT), ("closed", 23)):
        lab.serve("--allow", "any", name=name, port=port)
    attach = ("xdp", "attach", "veth0", "--mode", "generic", "--deny", "192.0.2.1")
    lab.ok(*attach)
    lab.ok("deny", "veth0", "10.1.0.3", "--port", "23:tcp", "--keep", "--tag", "scan")
    lab.ok("xdp", "detach", "veth0")
    lab.ok(*attach)
    assert [row["tags"] for row in lab.status("veth0")["live"]] == [["scan"], ["scan"]]
    with other.entered():
        assert served("10.1.0.2", to="10.1.0.1") and dropped("10.1.0.3", to="10.1.0.1")
        assert dropped("10.1.0.2", 23, to="10.1.0.1")


def test_threads_lose_no_claim(lab):
    lab.serve("--allow", "any")
    filters, banned = [running.find("web")], parse_prefix(BANNED)[0]
    tags = [f"thread-{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tag: change_entries(filters, [banned], DENY, tag=tag, keep=True), tags))
    assert sorted(claim.tag for claim in ledger.read(filters[0].loaded)[banned]) == tags


def test_deny_of_a_trusted_address_warns_and_kill_spares_it(lab):
    lab.serve("--allow", "any", "--trust", OTHER)
    with connect(BANNED) as doomed, connect(OTHER) as trusted:
        assert echoes(doomed) and echoes(trusted)
        done = lab.run("deny", "web", BANNED, OTHER, "--kill")
        assert done.stdout == "connections ended: 1\n" and echoes(trusted)
    (warning,) = done.stderr.splitlines()
    assert f"{OTHER} is trusted by --trust {OTHER}" in warning and "no effect" in warning
    assert served(OTHER) and dropped(BANNED)


@pytest.mark.parametrize("name", ["veth0", "uplink"])
def test_kill_spares_a_trusted_interface(lab, name):
    other = lab.neighbour()
    sh("ip link property add dev veth0 altname uplink")
    lab.serve("--allow", "any", "--trust-interface", name)
    with other.entered():
        trusted = connect("10.1.0.2", to="10.1.0.1")
    with trusted, connect(BANNED):
        assert lab.ok("deny", "web", BANNED, "10.1.0.2", "--kill") == "connections ended: 1\n" and echoes(trusted)


MPTCP_SERVER = f"""
import socket, sys, threading
listener = socket.socket(socket.AF_INET6, socket.SOCK_STREAM, {IPPROTO_MPTCP})
listener.bind(("::", {PORT}))
listener.listen()
def echo(connection):
    try:
        while data := connection.recv(99):
            connection.send(data)
    finally:
        print("ended", flush=True)
print("ready", flush=True)
while True:
    threading.Thread(target=echo, args=listener.accept()[:1]).start()
"""


def serve_in_cgroup(lab, *rules):
    path = lab.cgroup()
    lab.ok("attach", "--cgroup", path, "--name", "web", *rules)
    enter = ["sh", "-c", f'echo $$ >{path}/cgroup.procs; exec "$@"', "sh"]
    server = lab.popen([*enter, PYTHON, "-c", MPTCP_SERVER], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert server.stdout.readline() == "ready\n"
    return server


@pytest.mark.parametrize("protocol", [socket.IPPROTO_TCP, IPPROTO_MPTCP], ids=["tcp", "mptcp"])
def test_kill_ends_connections_of_a_cgroup(lab, protocol):
    server = serve_in_cgroup(lab, "--allow", "any", "--trust", OTHER)
    clients = {}
    for source in (BANNED, OTHER, INNOCENT):
        clients[source] = sock = lab.enter_context(socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol))
        sock.bind((source, 0))
        sock.settimeout(5)
        sock.connect(("127.0.0.1", PORT))
        assert echoes(sock)
    assert lab.ok("deny", "web", BANNED, OTHER, "--kill") == "connections ended: 1\n"
    assert select.select([server.stdout], [], [], 15)[0] and server.stdout.readline() == "ended\n"
    with contextlib.suppress(ConnectionError):
        assert clients[BANNED].recv(1) == b""
    assert echoes(clients[OTHER]) and echoes(clients[INNOCENT]) and dropped(BANNED)


def test_tags_survive_a_reload_that_replaces_a_cgroups_programs(lab):
    serve_in_cgroup(lab, "--rules", lab.write("rules", "Allow=any"))
    lab.ok("deny", "web", BANNED, "--tag", "a")
    lab.ok("deny", "web", BANNED, "--tag", "b", "--keep")
    earlier = [running.find("web")]
    lab.write("rules", "Allow=any\nRate=999/s")
    lab.ok("reload", "web")
    assert running.find("web").loaded.label.kinds != earlier[0].loaded.label.kinds
    lab.ok("forget", "web", BANNED, "--tag", "b")
    assert dropped(BANNED) and lab.status()["live"][0]["tags"] == ["a"]
    change_entries(earlier, [parse_prefix(BANNED)[0]], NOT_LISTED, tag="a")
    assert served(BANNED)


class Fail2ban:
    """A real server with the given jails, which all ban in the same way."""

    def __init__(self, lab, action, how="action = alfwrapper[target=web]", **jails):
        here = self._folder = lab.folder
        command = lab.write(
            "alfwrapper", f'#!/bin/sh\nPYTHONPATH={lab.product} exec {PYTHON} -m alfwrapper "$@"', 0o755
        )
        lab.write("f2b/action.d/alfwrapper.conf", action.read_text().replace("/usr/bin/alfwrapper", str(command)))
        lab.write("f2b/filter.d/login.conf", "[Definition]\nfailregex = failed from <ADDR>\ndatepattern = {NONE}\n")
        paths = f"socket = {here}/f2b.sock\npidfile = {here}/f2b.pid\nlogtarget = {lab.write('f2b.log', '')}"
        lab.write(
            "f2b/fail2ban.conf",
            f"[Definition]\n{paths}\nloglevel = INFO\ndbfile = {here}/f2b.db\nsyslogsocket = auto\n",
        )
        common = f"enabled = true\nfilter = login\nlogpath = {lab.write('auth.log', '')}\nbackend = polling\n"
        common += f"maxretry = 1\nusedns = no\nignoreself = false\n{how}\n"
        lab.write("f2b/jail.conf", "".join(f"[{name}]\n{common}bantime = {time}\n" for name, time in jails.items()))
        self.process = lab.popen(
            ["fail2ban-server", "-c", here / "f2b", "-f", "start"], os.environ, stdout=subprocess.DEVNULL
        )
        eventually(lambda: self.log().count("' started") == len(jails), 60)

    def log(self):
        return (self._folder / "f2b.log").read_text()

    def notice(self, source):
        with (self._folder / "auth.log").open("a") as file:
            file.write(f"failed from {source}\n")

    def tell(self, command):
        return sh(f"fail2ban-client -c {self._folder}/f2b {command}")

    def unban(self, jail, source):
        self.tell(f"set {jail} unbanip {source}")


def test_fail2ban_keeps_the_long_ban_through_the_short_ones_end_and_a_restart(lab):
    def tags():
        return [claim.tag for claims in ledger.read(running.find("web").loaded).values() for claim in claims]

    service = lab.serve("--allow", "any")
    server = Fail2ban(lab, lab.product / "units/fail2ban/alfwrapper.conf", short=3, long="5h", permanent=-1)
    server.notice(BANNED)
    eventually(lambda: len(tags()) == 3, 60)
    server.unban("permanent", BANNED)
    eventually(lambda: tags() == ["fail2ban-long"], 60)
    assert dropped(BANNED) and served(INNOCENT)
    service = restart(lab, service)
    assert dropped(BANNED) and served(INNOCENT) and hours_left(lab) == {BANNED: None}
    service.stop()
    server.unban("long", BANNED)
    lab.serve("--allow", "any")
    assert served(BANNED) and "ERROR" not in server.log()


def test_fail2ban_bans_and_logs_an_error_when_the_ban_cannot_be_kept(lab):
    lab.serve("--allow", "any")
    STORE.write_text("<html>" * 100)
    server = Fail2ban(lab, lab.product / "units/fail2ban/alfwrapper.conf", login="1h")
    server.notice(BANNED)
    eventually(lambda: "move the file away" in server.log(), 60)
    assert dropped(BANNED) and served(INNOCENT) and hours_left(lab) == {BANNED: 1}


@pytest.mark.parametrize("extension", [f"set login banip {BANNED}", "unban 192.0.2.1"], ids=["again", "longer bantime"])
def test_ban_that_fail2ban_extends_in_silence_lasts_until_fail2ban_lifts_it(lab, extension):
    lab.serve("--allow", "any")
    server = Fail2ban(lab, lab.product / "units/fail2ban/alfwrapper.conf", login="1h")
    server.tell(f"set login banip {BANNED}")
    server.tell("set login bantime 9h")
    server.tell(extension)
    assert "+ 3240" in server.tell("get login banip --with-time")
    assert hours_left(lab) == {BANNED: None} and dropped(BANNED) and served(INNOCENT)
    server.tell("stop")
    eventually(lambda: not hours_left(lab))
    assert served(BANNED) and "ERROR" not in server.log()


def test_fail2ban_that_crashed_restores_the_bans_that_are_due_and_no_others(lab):
    def banned_in_its_database():
        with contextlib.closing(sqlite3.connect(lab.folder / "f2b.db")) as store, store:
            store.execute("UPDATE bips SET timeofban = 1 WHERE ip = ?", (OTHER,))
            return store.execute("SELECT count(*) FROM bips").fetchone()[0]

    action = lab.product / "units/fail2ban/alfwrapper.conf"
    lab.serve("--allow", "any")
    lab.ok("deny", "web", "127.0.0.4")
    server = Fail2ban(lab, action, login="1h")
    server.tell(f"set login banip {BANNED} {OTHER}")
    eventually(lambda: banned_in_its_database() == 2)
    server.process.kill()
    server.process.wait()
    banned_in_its_database()
    (lab.folder / "f2b.sock").unlink()
    assert dropped(OTHER)
    server = Fail2ban(lab, action, login="1h")
    eventually(lambda: hours_left(lab).keys() == {BANNED, "127.0.0.4"}, 60)
    assert dropped(BANNED) and served(OTHER) and "ERROR" not in server.log()


CLIENT, NEIGHBOUR, BYSTANDER, NETWORK = "2001:db8:0:1::2", "2001:db8:0:1:a::3", "2001:db8:0:1:b::4", "2001:db8:0:1::/64"
ELSEWHERE = "2001:db8:0:2::2"
WIDE = "action = alfwrapper[target=web, ipv6_prefix=64]"


def banning(lab, how, **jails):
    lab.serve("--allow", "any")
    return Fail2ban(lab, lab.product / "units/fail2ban/alfwrapper.conf", how, **(jails or {"login": "1h"}))


def test_fail2ban_bans_a_network_until_its_last_client_is_unbanned(lab):
    server = banning(lab, WIDE)
    neighbour = lab.enter_context(connect(NEIGHBOUR))
    assert echoes(neighbour)
    server.notice(CLIENT)
    with pytest.raises(ConnectionResetError):
        neighbour.settimeout(60)
        neighbour.recv(1)
    assert dropped(BYSTANDER) and served(ELSEWHERE)
    server.tell(f"set login banip {NEIGHBOUR}")
    server.unban("login", CLIENT)
    assert dropped(BYSTANDER) and lab.status()["live"][0]["tags"] == [f"fail2ban-login for {NEIGHBOUR}"]
    server.unban("login", NEIGHBOUR)
    assert served(BYSTANDER) and served(CLIENT) and "ERROR" not in server.log()


def test_fail2ban_widens_only_global_ipv6_addresses_and_lifts_only_its_own_bans(lab):
    server = banning(lab, WIDE)
    lab.ok("deny", "web", ELSEWHERE, "--tag", "fail2ban-login for good")
    narrow = {BANNED, "::1", "fe80::7", "fd00::7", "64:ff9b::c000:207", "2001:db8:7::/48"}
    server.tell(f"set login banip {CLIENT} {' '.join(narrow)}")
    assert hours_left(lab).keys() == {NETWORK, ELSEWHERE, *narrow}
    server.tell("stop")
    eventually(lambda: hours_left(lab).keys() == {ELSEWHERE})
    assert served(CLIENT, to="2001:db8::1") and "ERROR" not in server.log()


def test_fail2ban_lifts_a_ban_after_a_reload_has_changed_its_width(lab):
    server = banning(lab, WIDE)
    server.tell(f"set login banip {CLIENT}")
    jails = lab.folder / "f2b/jail.conf"
    jails.write_text(jails.read_text().replace(", ipv6_prefix=64", ""))
    server.tell("reload")
    server.tell(f"set login banip {ELSEWHERE}")
    assert hours_left(lab).keys() == {NETWORK, ELSEWHERE}
    server.unban("login", f"{CLIENT} {ELSEWHERE}")
    assert served(CLIENT) and served(ELSEWHERE) and "ERROR" not in server.log()


def test_fail2ban_bans_the_address_and_logs_an_error_for_a_wrong_width(lab):
    server = banning(lab, WIDE.replace("64", "6"))
    server.tell(f"set login banip {CLIENT}")
    assert dropped(CLIENT) and served(NEIGHBOUR) and "stderr: 'ipv6_prefix must be 64 or 128" in server.log()


def test_fail2ban_takes_the_action_as_the_banaction_of_debians_jails(lab):
    stock = 'action = %(banaction)s[port="ssh", protocol="tcp", chain="<known/chain>"]'
    server = banning(lab, f"banaction = alfwrapper[target=web, ipv6_prefix=64]\n{stock}", sshd="1h", recidive="1w")
    for jail in ("sshd", "recidive"):
        server.tell(f"set {jail} banip {CLIENT}")
    server.unban("sshd", CLIENT)
    assert dropped(NEIGHBOUR) and served(ELSEWHERE) and "ERROR" not in server.log()


@pytest.mark.parametrize("own_rules", ["", "[X-Alfwrapper]\nAllow=any\n"], ids=["no rules left", "rules of its own"])
def test_kept_entries_end_with_a_units_last_rules(lab, etc, own_rules):
    etc("systemd/system/web.service", f"[Service]\nExecStart=/bin/true\n{own_rules}")
    owners = [kept.Identity(unit, "", "", frozenset({unit})) for unit in ("web.service", "other.service")]
    entries = {
        parse_prefix(each)[0]: [Claim(how, "", True, PERMANENT)] for each, how in ((BANNED, DENY), (OTHER, ALLOW))
    }
    with database.on_disk(writing=True) as store:
        for owner in owners:
            kept.write(store, owner, entries)
        store.commit()
    kept_entries.forget_if_unprotected("web.service")
    with database.on_disk() as store:
        assert [kept.read(store, owner) for owner in owners] == [entries if own_rules else {}, entries]
    assert lab.run("deny", "web.service", INNOCENT).returncode == (0 if own_rules else 2)


def test_action_file_of_the_first_release_still_bans_and_unbans(lab, first_release):
    lab.serve("--allow", "any")
    server = Fail2ban(lab, first_release / "units/fail2ban/alfwrapper.conf", login="1h")
    server.notice(BANNED)
    eventually(lambda: dropped(BANNED), 60)
    server.unban("login", BANNED)
    assert served(BANNED) and "ERROR" not in server.log()
