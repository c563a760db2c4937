"""Nothing that a service's user can write or set decides what root runs, reads or overwrites."""

import os
import subprocess
from pathlib import Path

import pytest
from lab import PORT, PYTHON, dropped, served, sh
from planted import assert_ignores_what_is_planted

from alfwrapper.packaging import launcher

SERVICE_USER, PERSON = 33, 1234
RULES = "[X-Alfwrapper]\nAllow=::1\n"
HOOK = "ExecStartPre=+alfwrapper attach --unit %n"
ADVICE = "add Requires=alfwrapper@%n.service and After=alfwrapper@%n.service"
COMPANION = "[Unit]\nRequires=alfwrapper@%n.service\nAfter=alfwrapper@%n.service\n"
PASS_ALL = '#include "alfwrapper.h"\nint filter(struct __sk_buff *skb) { return ALF_PASS; }\n'


@pytest.fixture
def home(lab):
    """A folder of the service's user."""
    (lab.folder / "home").mkdir()
    os.chown(lab.folder / "home", SERVICE_USER, SERVICE_USER)
    return lab.folder / "home"


@pytest.mark.parametrize("folder", ["bin", "a 'b' \\c"])
def test_launcher_ignores_the_callers_settings_and_passes_them_to_the_program(lab, folder):
    (lab.folder / folder).mkdir()
    (lab.folder / folder / "python").symlink_to(PYTHON)
    command = lab.write("alfwrapper", launcher.text(f"{lab.folder}/{folder}/python", str(lab.product)), 0o755)
    assert_ignores_what_is_planted(lab, command)


def test_root_compiles_outside_the_callers_temporary_folder(lab, home):
    before = home.stat().st_mtime_ns
    lab.ok("check", "--filter", lab.write("new.c", f"{PASS_ALL}// {lab.folder}"), env={"TMPDIR": str(home)})
    assert home.stat().st_mtime_ns == before


STEERING = [
    "RootDirectory=/srv/jail",
    "RootImage=/srv/jail.raw",
    "BindPaths=/srv/etc:/etc",
    "TemporaryFileSystem=/var",
    "EnvironmentFile=-HOME/missing",
    "EnvironmentFile=HOME/*.env",
    "EnvironmentFile=FOLDER/link",
    "EnvironmentFile=FOLDER/shared",
    "EnvironmentFile=FOLDER/preloading",
    "EnvironmentFile=-/tmp/not-there-yet",
    "EnvironmentFile=-%t/web/env\nRuntimeDirectory=web",
    'Environment=A=b "LD_PRELOAD=libm.so.6 HOME/a.so"',
    "Environment=LD_LIBRARY_PATH=/usr/lib:",
    "Environment=OPENSSL_CONF=HOME/openssl.cnf",
    "ExecSearchPath=HOME:/usr/bin",
]
HARMLESS = [
    "EnvironmentFile=-/etc/default/web-%i",
    "Environment=PATH=HOME/bin PYTHONPATH=HOME LD_PRELOAD=libm.so.6",
    "EnvironmentFile=HOME/env\nEnvironmentFile=",
    "RootDirectory=/srv/jail\nRootDirectoryStartOnly=yes",
    "WorkingDirectory=HOME\nProtectSystem=strict",
]


@pytest.fixture
def unit_with(lab, home):
    (lab.folder / "link").symlink_to(home / "env")
    lab.write("shared", "", 0o666)
    lab.write("preloading", f"# A comment\nLD_PRELOAD='{home}/a.so'\n")

    def write(setting, start=f"{HOOK}\nUser=www-data", head=""):
        text = f"{head}[Service]\n{setting}\n{start}\n{RULES}"
        return lab.write("web.service", text.replace("HOME", str(home)).replace("FOLDER", str(lab.folder)))

    return write


@pytest.mark.parametrize("setting", STEERING)
def test_check_fails_on_a_hook_that_can_be_steered_and_accepts_the_companion(lab, unit_with, setting):
    message = lab.fails("check", "--unit", unit_with(setting))
    assert "web.service:2: " in message and ADVICE in message
    lab.ok("check", "--unit", unit_with(setting, "User=www-data", COMPANION))


@pytest.mark.parametrize("setting", HARMLESS)
def test_check_accepts_a_hook_that_cannot_be_steered(lab, unit_with, setting):
    lab.ok("check", "--unit", unit_with(setting))


@pytest.mark.parametrize(
    "start",
    [
        "ExecStartPre=+/usr/bin/python3 -m alfwrapper attach --unit %n",
        "ExecStartPre=+HOME/venv/bin/alfwrapper attach --unit %n",
        "EnvironmentFile=HOME/env\nExecStart=alfwrapper run --user www-data --rules ./web.service -- server",
        f"EnvironmentFile=HOME/env\nUser=www-data\nExecReload=+alfwrapper reload %n\n{COMPANION}",
    ],
)
def test_every_line_that_runs_us_as_root_is_judged(lab, unit_with, start):
    assert "a user could steer what root runs" in lab.fails("check", "--unit", unit_with("", start))


def test_audit_finds_a_hook_that_can_be_steered_in_a_service_and_in_a_socket(lab, etc, home):
    assert lab.run("audit").returncode == 0
    setting = f"EnvironmentFile={home}/env"
    etc("systemd/system/web.service", f"[Service]\n{setting}\nUser=www-data\n{HOOK}\n{RULES}")
    etc("systemd/system/a.socket", f"[Socket]\n{setting}\nListenStream=80\n{HOOK.replace('Pre', 'Post')}\n{RULES}")
    done = lab.run("audit")
    assert done.returncode == 1 and "2 units that could give a user root" in done.stdout
    assert ADVICE in done.stdout and "a.socket:2: a user can write" in done.stdout


@pytest.mark.parametrize("flag", ["--allow-file", "--knock-key", "--rules", "--filter"])
def test_root_follows_no_link_out_of_a_users_folder_to_a_secret_or_a_device(lab, home, flag):
    secret = lab.write("secret", "swordfish\n", 0o600)
    hidden = lab.write("private/readable", "swordfish\n")
    hidden.parent.chmod(0o700)
    (home / "folder").symlink_to(lab.folder)
    for number, target in enumerate((secret, hidden, "/dev/zero", "folder/secret")):
        (link := home / f"link{number}").symlink_to(target)
        message = lab.fails("check", flag, link)
        assert f"a user can write {home}, and a link there leads to" in message and "swordfish" not in message


def test_root_reads_a_users_own_files_and_public_ones_through_links(lab, home):
    (home / "public").symlink_to(lab.write("public", "127.0.0.5\n"))
    (home / "current").symlink_to(lab.write("home/feeds/today", "127.0.0.6\n", 0o600))
    lab.ok("keygen", home / "laptop.key")
    lab.serve("--allow-file", home / "public", "--allow-file", home / "current", "--knock-key", home / "laptop.key")
    assert served("127.0.0.5") and served("127.0.0.6") and dropped("127.0.0.7")


def in_service(lab):
    """A command prefix that starts a command as systemd starts a service's."""
    cgroup = lab.cgroup() / "web.service"
    cgroup.mkdir()
    return ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; export SYSTEMD_EXEC_PID=$$; exec "$@"', cgroup]


def test_unit_loads_no_c_filter_that_a_service_can_write(lab, home):
    own = lab.write("home/own.c", PASS_ALL)
    including = lab.write("including.c", f'#include "{own}"\n')
    admins = lab.write("admin/filter.c", PASS_ALL)
    os.chown(admins.parent, PERSON, PERSON)
    words = ("run", "--listen", PORT, "--user", "nobody", "--filter")
    for source in (own, including):
        assert "move the source to /etc" in lab.fails(*words, source, "--", "true", before=in_service(lab))
    lab.ok(*words, admins, "--", "true", before=in_service(lab))
    lab.ok(*words, own, "--", "true")

    socket = f"[Socket]\nListenStream=80\n{HOOK.replace('Pre', 'Post')}\n[X-Alfwrapper]\nFilter={admins}\n"
    lab.ok("check", "--unit", lab.write("web.socket", socket))
    lab.write("web.service", f"[Service]\nUser={PERSON}\nExecStart=server\n")
    assert "move the source to /etc" in lab.fails("check", "--unit", "./web.socket")


def test_root_keeps_no_state_in_a_folder_that_a_service_has_been_given(lab, etc):
    """StateDirectory=alfwrapper in a unit with User= does that."""
    state, victim = Path("/var/lib/alfwrapper"), lab.write("victim", "")
    sh(f"mount -t tmpfs -o mode=755,uid={SERVICE_USER} tmpfs {state}")
    lab.callback(sh, f"umount {state}")
    (lab.folder / "elsewhere").mkdir()
    for name in ("last-good", "sets"):
        (state / name).symlink_to(lab.folder / "elsewhere")
    for name in ("kept-entries.sqlite", "spent-tokens"):
        (state / name).symlink_to(victim)
    etc("alfwrapper/sets/near.set", "[Set]\nHost=localhost\n")

    listed = lab.write("list", "127.0.0.5\n")
    service = lab.serve("--allow-file", listed, "--knock-key", lab.key(), before=in_service(lab))
    assert served("127.0.0.5") and dropped("127.0.0.6")
    for said in (service.said(), lab.fails("deny", "web", "127.0.0.9", "--keep"), lab.run("update", "near").stderr):
        assert f"{state}: a user can write this" in said
    assert victim.read_bytes() == b"" and not list((lab.folder / "elsewhere").iterdir())


def test_knock_client_reads_a_key_where_linuxs_flags_are_missing(lab):
    script = "import os, sys; del os.O_PATH, os.O_NONBLOCK, os.geteuid; from alfwrapper.knock import keys; "
    process = lab.popen(
        [PYTHON, "-c", f"{script}print(keys.read(sys.argv[1]).name)", lab.key()], stdout=subprocess.PIPE
    )
    assert process.communicate()[0] == "laptop\n"
