"""The parts of `protect` that need no running systemd: finding a unit's files, the drop-ins, and the upgrade step."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from compiled import remove_what_is_used_by, use_a_copy
from lab import PYTHON, sh

from alfwrapper.control.protect import drop_ins
from alfwrapper.systemd.origin import Origin
from alfwrapper.systemd.units import Unit

UNITS = Path("/etc/systemd/system")
SOCKET = "[Socket]\nListenStream=8080\nExecStartPost=+alfwrapper attach --unit %n\n"
OURS = "[X-Alfwrapper]\n"
NOTICE = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"
COMPANION = (
    "[Unit]\nRequires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service\nAssertPathExists=%t/alfwrapper/filtered/%n\n"
)
HOOK = "ExecStartPre=+/usr/bin/alfwrapper attach --unit %n\n"
FORMAT_2 = f"{NOTICE}# Format 2\n[Service]\nTimeoutStartSec=10min\n"


@pytest.fixture
def install(lab):
    """Writes a file into an empty /etc/systemd/system, which only this process's mount namespace has."""
    sh(f"mkdir -p {UNITS}; mount -t tmpfs -o mode=755 tmpfs {UNITS}")
    lab.callback(sh, f"umount {UNITS}")
    sh("mount -t tmpfs -o mode=755 tmpfs /usr/local/lib")
    lab.callback(sh, "umount /usr/local/lib")
    lab.callback(shutil.rmtree, "/run/systemd", ignore_errors=True)

    def write(name, text, mode=0o644):
        path = UNITS / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    return write


def test_check_reads_the_drop_ins_of_aliases_and_of_a_templates_dash_prefixes(lab, install):
    install("a-b@.socket", SOCKET + OURS + "Allow=10.0.0.0/8\n")
    (UNITS / "other@.socket").symlink_to("a-b@.socket")
    (UNITS / "third@.socket").symlink_to("other@.socket")
    counted = ("a-@lab", "a-@", "a-", "other@lab", "other@", "third@lab")
    for number, stem in enumerate((*counted, "a-@office", "other@office", "b-")):
        install(f"{stem}.socket.d/{number}.conf", f"{OURS}Deny=10.0.0.{number}\n")
    expected = ["Allow=10.0.0.0/8", *(f"Deny=10.0.0.{number}" for number in range(len(counted))), "ok"]
    for name in ("a-b@lab.socket", "other@lab.socket", UNITS / "third@lab.socket"):
        assert lab.ok("check", "--unit", name).splitlines() == expected


def test_a_unit_is_read_from_the_file_that_systemd_would_load_now(install):
    shipped = install("/run/systemd/system/web.socket", SOCKET + OURS + "Allow=10.0.0.1\n")
    origin = Origin([], unit="web.socket", unit_files=(str(shipped),))
    edited = install("web.socket", SOCKET + OURS + "Allow=10.0.0.2\n")
    assert origin.read().summary == ["Allow=10.0.0.2"]
    edited.unlink()
    assert origin._replace(unit_files=(str(edited),)).read().summary == ["Allow=10.0.0.1"]


@pytest.mark.parametrize(
    ("own", "is_raised"),
    [
        ("", True),
        ("TimeoutSec=5min 30s", True),
        ("TimeoutSec=1h\nTimeoutSec=20", True),
        ("TimeoutSec=900000ms", False),
        ("TimeoutSec=1h", False),
        ("TimeoutSec=0", False),
        ("TimeoutSec=infinity", False),
    ],
)
def test_a_sockets_timeout_is_raised_and_never_lowered(tmp_path, own, is_raised):
    (tmp_path / "web.socket").write_text(f"[Socket]\n{own}\n")
    line = drop_ins.timeout_line(Unit(str(tmp_path / "web.socket"), user=False))
    assert line == ("TimeoutSec=10min\n" if is_raised else "")


def upgrade(lab):
    process = lab.popen([PYTHON, "-m", "alfwrapper.packaging.upgrade"], stderr=subprocess.PIPE)
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 0, said
    return said


def test_watchdog_of_the_last_releases_trial_still_runs(lab, install):
    fields = {"id": "1", "unit": "web.service", "paths": [], "earlier": {}, "deadline": 0}
    start = "import sys; sys.path.append(sys.argv.pop(1)); from alfwrapper.systemd.protect.trials import main; main()"
    for version, status in ((1, 0), (2, 1)):
        record = install("/run/alfwrapper/trials/1.json", json.dumps({"version": version, **fields}))
        watchdog = lab.popen([PYTHON, "-I", "-S", "-c", start, lab.product, "wait", "1"], stderr=subprocess.PIPE)
        assert ("a later alfwrapper" in watchdog.communicate()[1], watchdog.returncode) == (version == 2, status)
    record.unlink()


def test_upgrade_migrates_the_first_releases_drop_ins_and_fills_the_cache(lab, install):
    upgrade(lab)  # This fills the shared cache, unless an earlier test has.
    install("web.socket", "[Socket]\nListenStream=8080\n")
    install("web.service", "[Service]\nExecStart=/bin/true\n")
    install("bad.socket", SOCKET + OURS + "Allow=10.0.0.0/33\n")
    hook = f"ExecStartPost=+/usr/bin/alfwrapper attach --unit %n\n\n{OURS}# Mine.\nKnockSourcePorts=7000,9000,8000\n"
    verify = "ExecStartPre=+/usr/bin/alfwrapper attach --verify --unit web.socket\n"
    socket = install("web.socket.d/alfwrapper.conf", f"{NOTICE}[Socket]\n{hook}", 0o600)
    service = install("web.service.d/alfwrapper-web.conf", f"{NOTICE}[Service]\n{verify}")
    start = ("run", "--listen", 8080, "--rules", UNITS / "web.socket", "--")
    use_a_copy(lab)
    removed = remove_what_is_used_by(lambda: lab.ok(*start, "true"))

    for _ in range(2):
        [warning] = upgrade(lab).splitlines()
        assert "bad.socket:5: Allow=10.0.0.0/33" in warning
        assert socket.read_text() == f"{NOTICE}# Format 3\n[Socket]\nTimeoutSec=10min\n{hook}"
        assert service.read_text() == f"{NOTICE}# Format 3\n{COMPANION}"
        assert socket.stat().st_mode & 0o777 == 0o600

    compiled = sorted(Path("/var/cache/alfwrapper").iterdir())
    lab.start(*start)
    assert removed <= set(compiled) and sorted(Path("/var/cache/alfwrapper").iterdir()) == compiled


def test_upgrade_replaces_a_services_hook_and_keeps_what_the_admin_added(lab, install):
    rules = f"\n{OURS}# Mine.\nAllow=::1\n"
    early = "# The unit's own ExecStartPre= runs before ours, and may listen for a moment, as `nginx -t` does.\n"
    early += HOOK.replace("StartPre=", "Condition=-")
    pip = HOOK.replace("/usr/bin/alfwrapper", '/opt/v/bin/python -I -S -c "from alfwrapper.cli import main" /opt/v')
    cases = {
        "plain": (FORMAT_2 + HOOK + rules, rules),
        "early": (FORMAT_2 + early + HOOK + rules, rules),
        "pip": (FORMAT_2 + pip + rules, rules),
        "added": (f"{FORMAT_2}{HOOK}Nice=5\n{rules}", f"[Service]\nNice=5\n{rules}"),
        "slower": (FORMAT_2.replace("10min", "1h") + HOOK + rules, f"[Service]\nTimeoutStartSec=1h\n{rules}"),
        "windows": ((FORMAT_2 + HOOK + rules).replace("\n", "\r\n"), rules),
        "uninstalled": (FORMAT_2 + HOOK + rules, rules),
    }
    for name, (old, _) in cases.items():
        install(f"{name}.service.d/alfwrapper.conf", old)
        if name != "uninstalled":
            install(f"{name}.service", "[Service]\nExecStart=/bin/true\n")
    assert upgrade(lab) == ""
    for name, (_, new) in cases.items():
        assert (UNITS / f"{name}.service.d/alfwrapper.conf").read_text() == f"{NOTICE}# Format 3\n{COMPANION}{new}"
    assert lab.ok("check", "--unit", "plain.service") == "Allow=::1\nok\n"
    for template in ("alfwrapper@.service", "alfwrapper-cleanup@.service"):
        assert " /usr/local/lib/alfwrapper attach " in Path("/usr/local/lib/systemd/system", template).read_text()


@pytest.mark.parametrize("masked", ["alfwrapper@.service", "alfwrapper@web.service.service"])
def test_masked_companion_fails_check_and_audit(lab, install, masked):
    install("web.socket", f"{SOCKET}{OURS}Allow=::1\n")
    install("web.service", f"{COMPANION}[Service]\nExecStart=/bin/true\n{OURS}Allow=::1\n")
    install("service.d/all.conf", "[Service]\nNice=1\n")
    lab.ok("check", "--unit", "web.service")
    (UNITS / masked).symlink_to("/dev/null")
    cause = f"{UNITS / masked}: this masks alfwrapper@web.service.service"
    for name in ("web.service", "web.socket"):
        assert cause in lab.fails("check", "--unit", name)
    assert cause in lab.run("audit").stdout


def test_upgrade_leaves_alone_what_it_cannot_migrate_and_says_why(lab, install):
    rules = f"{OURS}Interface=lo\n"
    cases = {
        "later": (f"{NOTICE}# Format 4\n[Service]\n{HOOK}{rules}", "", "a later alfwrapper wrote this"),
        "named": (FORMAT_2 + HOOK.replace("%n", "%n --name a") + rules, "", "this hook was edited"),
        "private": (FORMAT_2 + HOOK + rules, "PrivateNetwork=yes", "cannot be enforced with PrivateNetwork=yes"),
    }
    for name, (text, setting, _) in cases.items():
        install(f"{name}.service", f"[Service]\n{setting}\n")
        install(f"{name}.service.d/alfwrapper.conf", text)
    warnings = upgrade(lab).splitlines()
    assert len(warnings) == len(cases)
    for warning, (name, (text, _, cause)) in zip(warnings, cases.items()):
        assert cause in warning and (UNITS / f"{name}.service.d/alfwrapper.conf").read_text() == text


def test_pending_trial_is_migrated_and_its_permanent_drop_in_does_not_count_as_edited(lab, install):
    install("web.service", "[Service]\nExecStart=/bin/true\n")
    permanent = install("web.service.d/alfwrapper.conf", old := f"{FORMAT_2}{HOOK}{OURS}Allow=::1\n")
    tried = install("/run/systemd/system.control/web.service.d/alfwrapper.conf", old.replace("::1", "::2"))
    fields = {"id": "1", "unit": "web.service", "paths": [str(permanent)], "earlier": {str(permanent): old}}
    record = install("/run/alfwrapper/trials/1.json", json.dumps({"version": 1, **fields, "deadline": 5}))
    lab.callback(record.unlink)
    assert upgrade(lab) == ""
    assert tried.read_text() == f"{NOTICE}# Format 3\n{COMPANION}{OURS}Allow=::2\n"
    assert json.loads(record.read_text())["earlier"] == {str(permanent): tried.read_text().replace("::2", "::1")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--allow any", "no unit"),
        ("--undo", "or --all"),
        ("web --machine --allow any", "takes one target"),
        ("--container a --container b --allow any", "takes one target"),
        ("--container ../a --allow any", "not a container's name"),
        ("--containers --allow any", "--container NAME"),
        ("--undo --all --machine", "--all goes with --undo"),
        ("web --add", "no rules"),
        ("--machine --remove", "no rules"),
        ("web --add --remove --allow any", "not allowed with"),
        ("--undo web --remove", "use --remove alone"),
        ("--confirm web --diff", "has no --diff"),
        ("--confirm --all", "nothing is on trial"),
        ("--machine --port 22", "--port 22 has no rules"),
        ("--all", "--all goes with --undo"),
        ("--undo --all web", "--all goes with --undo"),
        ("--confirm web --allow any", "--confirm takes no rules"),
        ("web --try soon --allow any", "not a time"),
        ("web --try 5ms --allow any", "give a time like 2min"),
        ("web --try 2min --undo", "not allowed with"),
    ],
)
def test_a_wrong_command_line_is_refused(lab, words, message):
    assert message in lab.fails("protect", *words.split())
