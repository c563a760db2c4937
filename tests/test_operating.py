"""Seeing and changing a running filter."""

import itertools
import os
import signal
import subprocess
import threading
import time

import pytest
from lab import PORT, client, connect, dropped, echoes, eventually, served, sh, tap


def test_status_shows_rules_counts_and_no_secret(lab):
    key = lab.key()
    lab.serve("--allow", "127.0.0.2", "--deny", "127.0.0.3", "--knock", "17017,19019", "--knock-key", key)
    assert served("127.0.0.2", udp=True) and dropped("127.0.0.3", udp=True) and dropped("127.0.0.4", udp=True)
    lab.ok("deny", "web", "10.0.0.0/8", "--for", "1h")
    report = lab.status()
    assert report["addresses"] == ["tcp:[::]:4242", "udp:[::]:4242"] and report["rules"][0] == "Allow=127.0.0.2"
    assert (report["passed"], lab.drops()) == (1, {"denied": 1, "unlisted": 1})
    assert [(entry["prefix"], round(entry["seconds_left"], -2)) for entry in report["live"]] == [("10.0.0.0/8", 3600)]
    for form in ((), ("--json",), ("--prometheus",)):
        text = lab.ok("status", *form)
        assert "web" in text and not any(secret in text for secret in ("17017", "19019", key.read_text().split()[1]))


def test_metrics_pass_promtool_and_text_stays_text(lab):
    lab.serve("--allow-file", lab.write('a"b\\\n\x1b[2J.txt', "127.0.0.2"))
    lab.serve("--deny", "127.0.0.3", name="other", port=53)
    assert dropped("127.0.0.3", 53, udp=True) and served("127.0.0.2")
    metrics = lab.ok("status", "--prometheus")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    assert 'alfwrapper_dropped_packets_total{name="other",unit="",reason="denied"} 1\n' in metrics
    assert "\x1b" not in lab.ok("status") and "\x1b" in lab.status()["rules"][0]


def test_closed_socket_and_other_namespaces_are_not_in_status(lab):
    service = lab.serve("--allow", "any")
    with lab.namespace().entered():
        assert "no filters" in lab.ok("status")
    assert "has this name" in lab.fails("run", "--listen", 1, "--name", "web", "--allow", "any", "--", "id")
    with connect("::1") as sock:
        assert echoes(sock) and "web" in lab.ok("status")
        service.stop()
        assert "no filters" in lab.ok("status") and "no such filter" in lab.fails("reload", "web")


def test_live_entries_come_first_and_an_expired_one_uncovers(lab):
    lab.serve("--allow", "127.0.1.5", "--deny", "2001:db8::5")
    lab.ok("deny", "web", "127.0.1.0/24")
    lab.ok("allow", "web", "127.0.1.0/28", "2001:db8::/32")
    assert served("127.0.1.5") and served("2001:db8::5") and dropped("127.0.1.16")
    lab.ok("deny", "web", "127.0.1.5", "127.0.1.4/30", "127.0.1.0/28", "--for", "2s")
    assert dropped("127.0.1.5") and dropped("127.0.1.1")
    eventually(lambda: not dropped("127.0.1.5"))
    lab.ok("forget", "web", "127.0.1.0/28", "2001:db8::/32")
    assert dropped("127.0.1.5") and dropped("2001:db8::5")
    assert "Deny wins" in lab.fails("allow", "web", "127.0.1.0/24")
    lab.ok("forget", "web", "127.0.1.0/24")
    assert served("127.0.1.5") and not lab.status()["live"]


def test_deepest_nesting_of_expired_entries_uncovers_and_deeper_is_refused(lab):
    lab.serve("--allow", "127.0.0.0/8")
    nested = [f"127.0.0.0/{length}" for length in range(20, 29)]
    assert "at most 8" in lab.fails("deny", "web", *nested, "--for", "1h") and not lab.status()["live"]
    lab.ok("deny", "web", *nested[:8], "--for", "2s")
    assert dropped("127.0.0.1")
    eventually(lambda: not dropped("127.0.0.1"))


def test_bad_change_changes_nothing(lab):
    lab.serve("--allow", "any")
    for words in (
        ["127.0.0.2", "10.0.0.0/33"],
        ["127.0.0.2", "--for", "soon"],
        ["127.0.0.2", "0.0.0.255"],
        [],
        ["--port", "23"],
    ):
        lab.fails("deny", "web", *words)
    assert served("127.0.0.2") and not lab.status()["live"]


def test_kill_ends_only_that_sources_connections(lab):
    lab.serve("--allow", "any")
    lab.serve("--allow", "any", name="other", port=80)
    with connect("127.0.0.2") as doomed, connect("127.0.0.3") as kept, connect("127.0.0.2", 80) as elsewhere:
        lab.ok("deny", "web", "127.0.0.2")
        assert echoes(doomed)
        own_login = {"SSH_CONNECTION": f"127.0.0.2 1 127.0.0.1 {PORT}"}
        assert "lock out" in lab.fails("deny", "web", "127.0.0.2", "--kill", env=own_login)
        assert lab.ok("deny", "web", "127.0.0.2", "--kill") == "connections ended: 1\n"
        with pytest.raises(ConnectionError):
            echoes(doomed)
        assert echoes(kept) and echoes(elsewhere)


def test_explain_answers_from_the_live_state(lab):
    lab.write("feed.txt", "127.0.9.0/24\n")
    lab.serve("--allow", "127.0.0.2", "--deny-file", "feed.txt", "--knock-source-ports", "7000")
    lab.ok("deny", "web", "127.0.0.2")
    tap("127.0.0.5", source_port=7000)
    for address, status, why in (
        ("127.0.0.2", 1, "live deny"),
        ("127.0.9.1", 1, "feed.txt"),
        ("127.0.0.5", 0, "grant"),
        ("127.0.0.6", 1, "not knocked"),
    ):
        done = lab.run("explain", address, "--name", "web")
        assert done.returncode == status and why in done.stdout
        assert dropped(address) if status else served(address)


def test_dry_run_counts_and_passes(lab):
    lab.serve("--dry-run", "--allow", "127.0.0.2")
    assert served("127.0.0.3", udp=True) and lab.drops() == {"unlisted": 1} and "DRY RUN" in lab.ok("status")


def test_rate_is_per_source_and_per_64(lab):
    service = lab.serve("--rate", "3/h", "--deny", "127.0.0.9")
    with connect("127.0.0.2") as first:
        assert served("127.0.0.2") and served("127.0.0.2") and dropped("127.0.0.2")
        assert all(echoes(first) for _ in range(10))
    for host in range(1, 9):
        tap(f"2001:db8::{host}", udp=True)
    assert served("2001:db8:0:1::1", udp=True) and served("127.0.0.3")
    assert len([peer for peer in service.peers() if peer.startswith("2001:db8::")]) == 3


def test_rate_is_earned_back(lab):
    lab.serve("--rate", "1/2s")
    assert served("::1", udp=True) and dropped("::1", udp=True)
    eventually(lambda: not dropped("::1", udp=True))


def test_watch_shows_drops_and_says_what_it_left_out(lab):
    lab.serve("--allow", "127.0.0.2", "--knock-source-ports", "7000")
    tap("127.0.0.7", udp=True)
    with (lab.folder / "out").open("w") as file:
        watch = lab.spawn("watch", "web", stdout=file)
    watch.stderr.readline()
    assert served("127.0.0.2")
    tap("127.0.0.4", source_port=7000)
    with client("127.0.0.3", udp=True) as sock:
        for _ in range(20_000):
            sock.sendto(b"", ("127.0.0.1", PORT))

    def accounted():
        first, *lines = (lab.folder / "out").read_text().splitlines() or [""]
        shown = sum(line.split()[1:5] == ["127.0.0.3", "lo", "drop", "unlisted"] for line in lines)
        left_out = sum(int(line.split()[0]) for line in lines if line.endswith("left out"))
        return shown and left_out and shown + left_out == 20_000 and first

    assert eventually(accounted).split()[1:6] == ["127.0.0.4", "lo", "grant", "(source", "ports)"]


def test_top_ranks_sources_and_watch_ends_with_the_socket(lab):
    service = lab.serve("--allow", "::1")
    watch = lab.spawn("watch", "web", "--top")
    watch.stderr.readline()
    for source in ["127.0.0.3"] * 2 + ["127.0.0.4"] * 5:
        tap(source, udp=True)
    service.stop()
    last = watch.communicate(timeout=30)[0].split("SOURCE")[-1].splitlines()[1:3]
    assert [line.split()[:2] for line in last] == [["127.0.0.4", "5"], ["127.0.0.3", "2"]]


def filler(count):
    return "".join(f"10.{n >> 15}.{n >> 7 & 255}.{n << 1 & 255}\n" for n in range(count))


def test_reload_keeps_live_entries_grants_and_connections_at_any_size(lab):
    lab.serve("--allow-file", lab.write("list", "127.0.0.2"), "--knock-source-ports", "7000")
    lab.ok("allow", "web", "127.0.0.4")
    tap("127.0.0.5", source_port=7000)
    with connect("127.0.0.2") as sock:
        lab.write("list", filler(200_000) + "127.0.0.3")
        assert "200001" in lab.ok("reload", "web")
        assert echoes(sock) and dropped("127.0.0.2")
    assert all(served(f"127.0.0.{host}") for host in (3, 4, 5))


def test_bad_reload_keeps_the_old_rules_and_names_what_needs_a_restart(lab):
    lab.serve("--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.write("feed", "<html>429</html>")
    lab.write("own.c", "int filter(struct __sk_buff *skb) { return 0; }")
    for line, cause in (
        ("DenyFile=feed", "HTML"),
        ("Rate=1/s", "restarted for the first Rate="),
        ("Filter=own.c", "Filter="),
    ):
        lab.write("rules", f"Allow=127.0.0.3\n{line}")
        said = lab.fails("reload", "web")
        assert cause in said and "old rules stay" in said
    assert served("127.0.0.2") and dropped("127.0.0.3")


def test_reloads_under_traffic_leak_nothing_and_lose_nothing(lab):
    service = lab.serve("--allow", "127.0.0.0/24", "--deny-file", lab.write("list", "127.0.0.3"))
    finished, answers = threading.Event(), []

    def traffic():
        while not finished.wait(0.001) and len(answers) < 500_000:
            for udp in (True, False):
                tap("127.0.0.3", udp=udp)
            answers.append(served("127.0.0.2", udp=True))

    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        for size in itertools.islice(itertools.cycle((0, 5000, 20)), 30):
            lab.write("list", filler(size) + "127.0.0.3")
            lab.ok("reload", "web", "--force")
    finally:
        finished.set()
        thread.join()
    assert len(answers) > 100 and all(answers) and service.peers() == {"127.0.0.2"}
    assert lab.drops()["denied"] == 2 * len(answers)


def test_killed_and_racing_reloads_leave_old_rules_or_new(lab):
    sets = [("127.0.0.2", "2001:db8::2"), ("127.0.0.3", "2001:db8::3")]
    lab.serve("--allow-file", lab.write("list", "\n".join(sets[0])))
    began = time.monotonic()
    lab.write("list", filler(30_000) + "\n".join(sets[0]))
    lab.ok("reload", "web")
    usual = time.monotonic() - began
    for step in range(1, 13):
        lab.write("list", filler(30_000) + "\n".join(sets[step % 2]))
        writers = [lab.spawn("reload", "web") for _ in range(2)]
        time.sleep(usual * step / 6)
        for writer in writers:
            writer.send_signal(signal.SIGKILL)
            writer.wait()
        passed = lab.status()["passed"]
        for source in (*sets[0], *sets[0][:1], *sets[1] * 4, *sets[1][:1] * 4):
            tap(source, udp=True)
        assert lab.status()["passed"] - passed in (3, 12)
    assert [writer.wait() for writer in [lab.spawn("reload", "web") for _ in range(3)]] == [0, 0, 0]
    assert served(sets[0][1]) and dropped(sets[1][0])


def test_real_fail2ban_bans_and_unbans(lab):
    lab.serve("--allow", "any")
    command = lab.write(
        "alfwrapper", f'#!/bin/sh\nPYTHONPATH={lab.product} exec /usr/bin/python3 -m alfwrapper "$@"', 0o755
    )
    action = (lab.product / "units/fail2ban/alfwrapper.conf").read_text()
    lab.write("f2b/action.d/alfwrapper.conf", action.replace("/usr/bin/alfwrapper", str(command)))
    lab.write("f2b/filter.d/login.conf", "[Definition]\nfailregex = failed from <ADDR>\ndatepattern = {NONE}\n")
    log, here = lab.write("auth.log", ""), lab.folder
    settings = f"socket = {here}/f2b.sock\npidfile = {here}/f2b.pid\nlogtarget = {here}/f2b.log\nloglevel = INFO"
    lab.write("f2b/fail2ban.conf", f"[Definition]\n{settings}\ndbfile = None\nsyslogsocket = auto\n")
    jail = f"enabled = true\nfilter = login\nlogpath = {log}\nbackend = polling\nmaxretry = 2\nusedns = no"
    lab.write("f2b/jail.conf", f"[login]\n{jail}\nignoreself = false\naction = alfwrapper[target=web]\n")
    lab.popen(["fail2ban-server", "-c", here / "f2b", "-f", "start"], os.environ, stdout=subprocess.DEVNULL)
    eventually(lambda: os.path.exists(here / "f2b.log") and "started" in (here / "f2b.log").read_text(), 60)
    with connect("127.0.0.2") as sock, log.open("a", buffering=1) as file:
        file.write("failed from 127.0.0.2\n" * 3)
        sock.settimeout(60)
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    assert dropped("127.0.0.2") and served("127.0.0.3")
    sh(f"fail2ban-client -c {here}/f2b set login unbanip 127.0.0.2")
    eventually(lambda: not dropped("127.0.0.2"))


def test_doctor_finds_what_is_there_and_says_how_to_fix_the_rest(lab):
    assert "ok     all stock rules at once" in lab.ok("doctor")
    rows = [row for row in lab.ok("doctor", user=1234).splitlines() if row.startswith("lacks")]
    assert "CAP_BPF" in rows[0] and any("systemctl enable --now alfwrapper-broker.socket" in row for row in rows)


def test_short_ban_does_not_erase_a_long_one(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", "127.0.0.3")
    lab.ok("deny", "web", "127.0.0.3", "--for", "1ms")
    lab.ok("forget", "web", "127.0.0.3", "--timed-deny")
    assert dropped("127.0.0.3") and served("127.0.0.2")


def test_changes_do_not_lock_out_the_ssh_connection_they_come_from(lab):
    login = {"env": {"SSH_CONNECTION": f"127.0.0.2 1 127.0.0.1 {PORT}"}}
    lab.serve("--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.write("rules", "Allow=127.0.0.20")
    for words in (("reload", "web"), ("deny", "web", "127.0.0.0/24")):
        assert "lock out" in lab.fails(*words, **login)
    lab.ok("deny", "web", "127.0.0.3", **login)
    assert served("127.0.0.2")
    lab.ok("reload", "web", "--force", **login)
    assert dropped("127.0.0.2")


def test_reload_opens_to_everyone_only_when_forced(lab):
    lab.serve("--rate", "99/s", "--rules", lab.write("rules", "Allow=127.0.0.2"))
    lab.write("rules", "Deny=127.0.0.9")
    assert "to everyone" in lab.fails("reload", "web") and dropped("127.0.0.3")
    lab.ok("reload", "web", "--force")
    assert served("127.0.0.3")


def test_faster_rate_frees_a_limited_source(lab):
    lab.serve("--rules", lab.write("rules", "Rate=1/h"))
    assert served("::1", udp=True) and dropped("::1", udp=True)
    lab.write("rules", "Rate=1000/s")
    lab.ok("reload", "web")
    eventually(lambda: not dropped("::1", udp=True))
