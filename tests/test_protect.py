"""The parts of `protect` that need no running systemd: finding a unit's files, the drop-ins, and the upgrade step."""

import shutil
import subprocess
from pathlib import Path

import pytest
from lab import PYTHON, sh

from alfwrapper.errors import Error
from alfwrapper.systemd.origin import Origin
from alfwrapper.systemd.protect import drop_ins
from alfwrapper.systemd.units import Unit

UNITS = Path("/etc/systemd/system")
SOCKET = "[Socket]\nListenStream=8080\nExecStartPost=+alfwrapper attach --unit %n\n"
OURS = "[X-Alfwrapper]\n"
NOTICE = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"


@pytest.fixture
def install(lab):
    """Writes a file into an empty /etc/systemd/system, which only this process's mount namespace has."""
    sh(f"mkdir -p {UNITS}; mount -t tmpfs -o mode=755 tmpfs {UNITS}")
    lab.callback(sh, f"umount {UNITS}")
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


def merged(earlier, *flags):
    return drop_ins.rule_sections(Origin(list(flags)).settings(), earlier, "web.conf").replace("\n\n", "\n").strip()


def test_new_rules_replace_only_their_own_section():
    plain, web = OURS + "AllowFile=/a%%b\n", "[X-Alfwrapper 80 443]\nAllow=any\n"
    assert merged(plain + web, ("Deny", "::1")) == f"{OURS}Deny=::1\n{web}".strip()
    assert merged(plain + web, ("--port", "443,80"), ("Deny", "::1")) == f"{plain}[X-Alfwrapper 80 443]\nDeny=::1"


def test_outgoing_rules_beside_a_port_do_not_open_the_other_ports():
    earlier = OURS + "Allow=private\nConnectAllow=10.0.0.1\n"
    flags = [("--port", "80"), ("Allow", "any"), ("ConnectAllow", "10.0.0.2")]
    assert merged(earlier, *flags) == f"{OURS}Allow=private\nConnectAllow=10.0.0.2\n[X-Alfwrapper 80]\nAllow=any"
    with pytest.raises(Error, match=r"web\.conf:2: --dry-run would also stop enforcing this"):
        merged(earlier, *flags, ("DryRun", "yes"))


@pytest.mark.parametrize(
    ("own", "is_raised"),
    [
        ("", True),
        ("TimeoutStartSec=5min 30s", True),
        ("TimeoutStartSec=1h\nTimeoutSec=20", True),
        ("TimeoutStartSec=900000ms", False),
        ("TimeoutSec=1h", False),
        ("TimeoutStartSec=0", False),
        ("TimeoutStartSec=infinity", False),
        ("Type=oneshot", False),
    ],
)
def test_the_timeout_is_raised_and_never_lowered(tmp_path, own, is_raised):
    (tmp_path / "web.service").write_text(f"[Service]\n{own}\n")
    line = drop_ins.timeout_line(Unit(str(tmp_path / "web.service"), user=False))
    assert line == ("TimeoutStartSec=10min\n" if is_raised else "")


def upgrade(lab):
    process = lab.popen([PYTHON, "-m", "alfwrapper.packaging.upgrade"], stderr=subprocess.PIPE)
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 0, said
    return said


def test_upgrade_migrates_the_first_releases_drop_ins_and_fills_the_cache(lab, install):
    install("web.socket", "[Socket]\nListenStream=8080\n")
    install("web.service", "[Service]\nExecStart=/bin/true\n")
    install("bad.socket", SOCKET + OURS + "Allow=10.0.0.0/33\n")
    hook = f"ExecStartPost=+/usr/bin/alfwrapper attach --unit %n\n\n{OURS}# Mine.\nKnockSourcePorts=7000,9000,8000\n"
    verify = "ExecStartPre=+/usr/bin/alfwrapper attach --verify --unit web.socket\n"
    socket = install("web.socket.d/alfwrapper.conf", f"{NOTICE}[Socket]\n{hook}", 0o600)
    service = install("web.service.d/alfwrapper-web.conf", f"{NOTICE}[Service]\n{verify}")
    sh("mount -t tmpfs -o mode=755 tmpfs /var/cache/alfwrapper")
    lab.callback(sh, "umount /var/cache/alfwrapper")

    for _ in range(2):
        [warning] = upgrade(lab).splitlines()
        assert "bad.socket:5: Allow=10.0.0.0/33" in warning
        assert socket.read_text() == f"{NOTICE}# Format 2\n[Socket]\nTimeoutSec=10min\n{hook}"
        assert service.read_text() == f"{NOTICE}# Format 2\n[Service]\nTimeoutStartSec=10min\n{verify}"
        assert socket.stat().st_mode & 0o777 == 0o600

    compiled = sorted(Path("/var/cache/alfwrapper").iterdir())
    lab.start("run", "--listen", 8080, "--rules", UNITS / "web.socket", "--")
    assert compiled and sorted(Path("/var/cache/alfwrapper").iterdir()) == compiled


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--allow any", "no unit"),
        ("--undo", "or --all"),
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
