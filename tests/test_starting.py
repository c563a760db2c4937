"""A unit that has started before starts again with a broken list or key."""

import json
import os
import shutil
from pathlib import Path

import pytest
from forking_lab import forkable
from lab import PORT, PYTHON, dropped, served, sh

UNIT = "web.service"
COPIES = Path("/var/lib/alfwrapper/last-good")
# `run`, in a process that takes itself for the main one of a unit. tests/guest has the same under systemd.
IN_A_UNIT = f"""
import sys
from alfwrapper import cli
from alfwrapper.systemd import own_unit
own_unit.name = lambda: {UNIT!r}
sys.argv = ["alfwrapper", *sys.argv[4:]]
sys.exit(cli.main())
"""
AS_UNIT = {"before": forkable(IN_A_UNIT)}


@pytest.fixture(autouse=True)
def first_start(lab):
    shutil.rmtree(COPIES, ignore_errors=True)


def start(lab, *rules, **how):
    return lab.serve(*rules, **AS_UNIT, **how)


def start_fails(lab, *rules):
    return lab.fails("run", "--listen", PORT, *rules, "--", "true", **AS_UNIT)


@pytest.mark.parametrize("damage", ["<html>429</html>", "", "127.0.0.3\n127.0.0.", None])
def test_broken_list_is_replaced_by_its_last_good_copy(lab, damage):
    rules = ("--allow-file", "list")
    lab.write("list", "127.0.0.2\n2001:db8::2")
    start(lab, *rules).stop()
    os.unlink(lab.folder / "list") if damage is None else lab.write("list", damage)
    for _ in range(2):
        service = start(lab, *rules)
        assert served("127.0.0.2") and served("2001:db8::2") and dropped("127.0.0.3")
        assert "last good copy" in service.said() and "last good copy" in "".join(lab.status()["problems"])
        service.stop()
    start(lab, *rules)
    assert "list" in lab.fails("check", *rules) and "old rules stay" in lab.fails("reload", "web")
    lab.write("list", "127.0.0.3")
    lab.ok("reload", "web")
    assert served("127.0.0.3") and dropped("127.0.0.2") and lab.status()["problems"] == []


def test_copy_follows_reloads_and_covers_the_files_of_a_set(lab, etc):
    etc("alfwrapper/sets/office.set", "[Set]\nFile=office.txt\n")
    members = etc("alfwrapper/sets/office.txt", "127.0.0.2")
    service = start(lab, "--allow", "@office")
    members.write_text("127.0.0.3")
    lab.ok("reload", "web")
    service.stop()
    members.unlink()
    start(lab, "--allow", "@office")
    assert served("127.0.0.3") and dropped("127.0.0.2") and "office.txt" in lab.status()["problems"][0]


def test_deleted_key_is_left_out_and_the_port_stays_closed(lab):
    lost, kept = lab.key("lost"), lab.key("kept")
    stolen = lab.write("stolen.key", lost.read_text(), 0o600)
    rules = ("--allow", "127.0.0.2", "--knock-key", lost, "--knock-key", kept)
    start(lab, *rules).stop()
    secret = lost.read_text().split()[1]
    assert not any(secret in path.read_text() for path in COPIES.glob("*/*"))
    lost.unlink()
    service = start(lab, *rules)
    assert "without a key" in lab.status()["problems"][0] and served("127.0.0.2")
    assert lab.run("knock", "127.0.0.1", PORT, "--key", stolen, "--timeout", "1s").returncode and dropped("127.0.0.1")
    lab.ok("knock", "127.0.0.1", PORT, "--key", kept)
    assert served("127.0.0.1")
    service.stop()
    kept.write_text("damaged")
    start(lab, *rules[2:])
    assert dropped("127.0.0.1") and dropped("127.0.0.2") and len(lab.status()["problems"]) == 2


def test_first_start_new_list_broken_rule_and_damaged_copy_fail(lab):
    assert "list" in start_fails(lab, "--allow-file", "list")
    assert "no.key" in start_fails(lab, "--knock-key", "no.key")
    lab.write("list", "127.0.0.2")
    start(lab, "--allow-file", "list").stop()
    lab.write("list", "<html>")
    assert "other" in start_fails(lab, "--allow-file", "list", "--deny-file", "other").rpartition("\n")[2]
    assert "32 bits" in start_fails(lab, "--allow-file", "list", "--allow", "10.0.0.0/33")
    assert "list" in lab.fails("run", "--listen", PORT, "--allow-file", "list", "--", "true")
    [copy] = COPIES.glob("*/*.list")
    header, body = copy.read_text().splitlines()
    for text in (
        f"{header}\n{body.replace('5', '6')}",
        header,
        json.dumps({**json.loads(header), "version": 2}) + f"\n{body}",
    ):
        copy.write_text(text)
        assert "list:1" in start_fails(lab, "--allow-file", "list")


def test_copy_of_a_later_version_is_left_untouched(lab):
    start(lab, "--allow-file", lab.write("list", "127.0.0.2")).stop()
    [copy] = COPIES.glob("*/*.list")
    copy.write_text(later := copy.read_text().replace('"version": 1', '"version": 2'))
    service = start(lab, "--allow-file", lab.write("list", "127.0.0.3"))
    assert "a later alfwrapper wrote this" in service.said() and copy.read_text() == later
    assert served("127.0.0.3") and dropped("127.0.0.2")


@pytest.mark.parametrize("options", ["ro", "size=4k"])
def test_unwritable_state_folder_does_not_stop_a_start(lab, options):
    sh(f"mount -t tmpfs -o {options},mode=755 tmpfs /var/lib/alfwrapper")
    lab.callback(sh, "umount /var/lib/alfwrapper")
    service = start(lab, "--allow-file", lab.write("list", "127.0.0.2"))
    assert served("127.0.0.2") and dropped("127.0.0.3") and "may stop the next start" in service.said()
    assert not list(COPIES.glob("*/.draft*"))


FRIEND, BANNED, STRANGER = "127.0.0.2", "127.0.9.1", "127.77.0.9"
OLD_PORT = PORT + 1
OLD, NEW = f"[X-Alfwrapper {OLD_PORT}]\n", f"[X-Alfwrapper {PORT}]\n"
CLOSED, DENIALS = f"Allow={FRIEND}\n", "Deny=127.0.9.1 127.0.9.2 127.0.9.3 127.0.9.4\n"
PUBLIC = "[X-Alfwrapper 80]\nAllow=any\n"
# It binds the port itself, so a start cannot know which ports the rules are for.
LISTENING = [
    PYTHON,
    "-c",
    f"import os, socket, sys; os.set_inheritable(fd := socket.create_server(('', {PORT})).detach(), True);"
    "os.dup2(fd, 3); os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS='1');"
    "os.execv(sys.argv[1], sys.argv[1:])",
]


@pytest.mark.parametrize(
    ("before", "after", "admitted"),
    [
        (f"{PUBLIC}{DENIALS}{OLD}{CLOSED}", f"{PUBLIC}{NEW}{CLOSED}", [FRIEND]),
        (f"{OLD}{CLOSED}{PUBLIC}Deny=10.0.0.12\n", f"{NEW}{CLOSED}{PUBLIC}Deny=10.0.0.1", [FRIEND]),
        (f"Rate=99/s\n{OLD}{CLOSED}", f"Rate=99/s\n{NEW}{CLOSED}", [FRIEND]),
        (OLD + CLOSED, f"[X-Alfwrapper {PORT}-{OLD_PORT}]\n{CLOSED}{PUBLIC}Deny=typo\n", [FRIEND]),
        (OLD + CLOSED, f"{OLD}{CLOSED}{NEW}Allow={STRANGER}\n{PUBLIC}DenyFile=missing\n", [STRANGER]),
        (f"{OLD}{CLOSED}Knock=7000,9000,8000\n", f"{NEW}{CLOSED}Knock=7000,9000,8000\n", [FRIEND]),
        (f"{OLD}Allow=any\n{DENIALS}", f"{NEW}Allow=any\n", []),
        (f"{OLD}Allow=127.0.0.25\n", f"{NEW}Allow={FRIEND}", []),
        (OLD + CLOSED, f"{NEW}{CLOSED}DryRun=yes\n", []),
        (OLD + CLOSED, f"{NEW}Trust={FRIEND}\n", []),
        (OLD + CLOSED, NEW, []),
        (OLD + CLOSED, f"{NEW}Allow={FRIEND}/33\n", []),
        (OLD + CLOSED, f"{NEW}Alow={FRIEND}\n", []),
        (OLD + CLOSED, f"[X-Alfwraper {PORT}:tpc\n{CLOSED}", []),
        (OLD + CLOSED, (NEW + CLOSED).encode("utf-16"), []),
    ],
)
def test_port_that_only_the_refused_rules_name_is_never_left_open(lab, before, after, admitted):
    def run():
        return lab.start("run", "--name", "web", "--rules", "rules", "--", *LISTENING, **AS_UNIT)

    lab.write("rules", before)
    run().stop()
    lab.write("rules", after)
    for _ in range(2):
        service = run()
        assert [each for each in (FRIEND, BANNED, STRANGER) if not dropped(each)] == admitted
        assert "last in force" in service.said()
        service.stop()
    lab.write("rules", f"{before}{NEW}{CLOSED}{PUBLIC}")
    assert "last in force" not in run().said() and served(FRIEND) and dropped(STRANGER)
