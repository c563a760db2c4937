"""A unit that has started before starts again with a broken list or key."""

import json
import os
import shutil
from pathlib import Path

import pytest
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
AS_UNIT = {"before": [PYTHON, "-c", IN_A_UNIT]}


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
