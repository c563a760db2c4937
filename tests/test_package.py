"""The .deb, with the real dpkg and apt, in a throw-away overlay of this machine. No systemd runs there."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from compiled import remove_what_is_used_by
from lab import ROOT, Lab, sh
from planted import assert_ignores_what_is_planted

from alfwrapper import __version__

HOOK = "[Socket]\nExecStartPost=+/usr/bin/alfwrapper attach --unit %n\n"
PIP_COMMAND = '/usr/bin/python3 -I -S -c "import sys; from alfwrapper.cli import main; sys.exit(main())" /opt'


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return Path(sh(f"{ROOT}/debian/build {tmp_path_factory.mktemp('package')}").strip())


class Machine:
    def __init__(self, root):
        self.root = root

    def run(self, script, check=True):
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
        done = subprocess.run(
            ["chroot", self.root, "sh", "-ec", script],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0 or not check, done.stdout
        return done

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def has(self, path):
        return os.path.lexists(self.root / path)


def overlay(lab, package, lower):
    """The lab's mount and network namespaces keep all of this private."""
    root = lab.folder / "root"
    layers = f"lowerdir={lower},upperdir=upper,workdir=work"
    sh(f"cd {lab.folder}; mkdir root upper work; mount -t overlay -o {layers} none root")
    lab.callback(sh, f"umount --recursive {root}")
    for folder in ("run", "home", "dev", "var/lib/apt/lists"):
        sh(f"mount -t tmpfs -o mode=755 tmpfs {root}/{folder}")
    sh(f"mount -t proc proc {root}/proc")
    sh(f"mknod -m 666 {root}/dev/null c 1 3; cp {package} {root}/run/alfwrapper.deb")
    return Machine(root)


@pytest.fixture(scope="module")
def installation(public_copy, package):
    """The layer of files that installing the package changes."""
    layer, cache = public_copy.parent / "installation", "/var/cache/alfwrapper"
    with Lab(public_copy) as lab:
        made = overlay(lab, package, "/")
        made.run("rm -rf /var/lib/man-db/auto-update /var/lib/alfwrapper /etc/alfwrapper /usr/local/bin/alfwrapper")
        sh(f"mkdir -p {made.root}{cache}; cp -a {cache} {made.root}/var/cache")  # It saves compiling.
        made.run("dpkg -i /run/alfwrapper.deb")
        sh(f"cp -a {made.root}{cache} /var/cache; cp -a {lab.folder}/upper {layer}")
    yield layer
    sh(f"rm -r {layer}")


@pytest.fixture
def machine(lab, package, installation):
    return overlay(lab, package, f"{installation}:/")


def test_lintian_finds_nothing_but_the_missing_licence(package):
    report = subprocess.run(["lintian", "--allow-root", package], capture_output=True, text=True, timeout=600)
    assert re.findall(r"^[EW]: .*", report.stdout, re.MULTILINE) == ["E: alfwrapper: no-copyright-file"], report.stderr
    assert package.name == f"alfwrapper_{__version__}_all.deb"


def test_packaged_command_ignores_the_callers_settings(lab, package):
    sh(f"dpkg-deb --extract {package} {lab.folder}/deb")
    folder = "/usr/lib/python3/dist-packages"
    mount = f'mount -t overlay -o lowerdir={lab.folder}/deb{folder}:{folder} none {folder}; exec "$@"'
    before = ["/usr/bin/unshare", "--mount", "/bin/sh", "-ec", f"/bin/{mount}", "sh"]
    assert_ignores_what_is_planted(lab, lab.folder / "deb/usr/bin/alfwrapper", before)


def test_only_the_update_timer_is_enabled_and_an_upgrade_respects_the_admins_choice(machine):
    enabled = "find /etc/systemd -type l -name 'alfwrapper*'"
    timer = "/etc/systemd/system/timers.target.wants/alfwrapper-update.timer"
    machine.run("dpkg -i /run/alfwrapper.deb")
    assert machine.run(enabled).stdout.split() == [timer]
    assert machine.has("usr/lib/systemd/user/alfwrapper-update.timer")
    machine.run(f"rm {timer}; dpkg -i /run/alfwrapper.deb")
    assert machine.run(enabled).stdout == ""


def test_check_accepts_every_example_and_fail2ban_has_its_action(machine):
    examples = "/usr/share/doc/alfwrapper/examples"
    machine.run(f'for unit in {examples}/*/*.socket; do alfwrapper check --unit "$unit"; done')
    assert machine.has("etc/fail2ban/action.d/alfwrapper.conf")


def test_upgrade_migrates_drop_ins_and_compiles_their_filters_and_only_warns_when_that_fails(machine):
    drop_in = "etc/systemd/system/web.socket.d/alfwrapper.conf"
    notice = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n"
    machine.write("etc/systemd/system/web.socket", "[Socket]\nListenStream=8080\n")
    machine.write(drop_in, f"{notice}{HOOK}\n[X-Alfwrapper]\nAllow=::1\n")
    start = "alfwrapper run --listen 8080 --allow ::1 -- true"
    removed = remove_what_is_used_by(lambda: machine.run(start), machine.root / "var/cache/alfwrapper")
    assert "warning" not in machine.run("dpkg -i /run/alfwrapper.deb").stdout
    assert "# Format 3" in (machine.root / drop_in).read_text()
    assert removed <= set(machine.root.glob("var/cache/alfwrapper/*"))

    machine.write("usr/lib/python3/dist-packages/alfwrapper/packaging/upgrade.py", "raise SystemExit(1)\n")
    assert "alfwrapper: warning" in machine.run("/var/lib/dpkg/info/alfwrapper.postinst configure 0.1.0").stdout


def test_removal_names_the_units_that_need_it_and_upgrades_go_through(machine):
    system, user = "etc/systemd/system", ".config/systemd/user"
    dependent = {
        "ssh.socket": (f"{system}/ssh.socket.d/alfwrapper.conf", HOOK),
        "ssh.service": (f"{system}/ssh.service.d/alfwrapper-ssh.conf", f"ExecStartPre=+{PIP_COMMAND} attach --verify"),
        "web.socket": ("run/systemd/system/web.socket", "[X-Alfwrapper 8080]\r\nAllow=::1\r\n"),
        "long@.service": (f"{system}/long@.service", "ExecStart = env \\\n# why\n  alfwrapper run -- x"),
        "shell.service": ("usr/lib/systemd/system/shell.service", "ExecStart=sh -c 'alfwrapper run -- x'"),
        "alfwrapper-mine.service": (f"{system}/alfwrapper-mine.service", "ExecStart=-alfwrapper reload web"),
        "needy.service": (f"{system}/needy.service", "[Unit]\nRequires=a.service alfwrapper-broker.socket"),
        "app.service": (f"{system}/app.service", "[Unit]\nRequires=alfwrapper@%n.service"),
        "alfwrapper-xdp@eth0.service": (f"{system}/multi-user.target.wants/alfwrapper-xdp@eth0.service", ""),
        "shared.service (all users)": ("etc/systemd/user/shared.service", "ExecStart=python3 -m alfwrapper run -- x"),
        "mine.service (user alice)": (f"srv/alice/{user}/mine.service", "ExecStart=alfwrapper run -- x"),
        "mine.socket (user unlisted)": (f"home/unlisted/{user}/mine.socket", HOOK),
    }
    unrelated = {
        f"{system}/off.socket": "#ExecStartPost=+alfwrapper attach --unit %n\n",
        f"{system}/off.socket.d/alfwrapper.conf.disabled": HOOK,
        f"{system}/feed.service": "Description=for alfwrapper\nExecStart=cp a /var/lib/alfwrapper/feeds/web/a\n",
        f"{system}/alfwrapper-broker.service.d/quota.conf": "ExecStart=\nExecStart=alfwrapper broker --filters 99\n",
    }
    machine.run(f"useradd -d /srv/alice alice; mkdir -p /srv/alice/{user}; mkfifo /srv/alice/{user}/pipe.service")
    for path, text in [*dependent.values(), *unrelated.items()]:
        machine.write(path, text)

    for request in ("remove alfwrapper", "purge alfwrapper", "remove python3-bpfcc"):
        refusal = machine.run(f"apt-get --yes {request}", check=False)
        named = dict(re.findall(r"^  (\S+\.(?:socket|service).*): /(.*)", refusal.stdout, re.MULTILINE))
        assert refusal.returncode and named == {unit: path for unit, (path, _) in dependent.items()}
        assert "ALFWRAPPER_FORCE_REMOVE=1" in refusal.stdout
        assert machine.run("dpkg-query -W -f '${db:Status-Abbrev}' alfwrapper python3-bpfcc").stdout == "ii ii "
    machine.run("dpkg -i /run/alfwrapper.deb; alfwrapper check --allow ::1")

    machine.run("ALFWRAPPER_FORCE_REMOVE=1 apt-get --yes remove alfwrapper")
    assert not machine.has("usr/bin/alfwrapper") and machine.has(dependent["ssh.socket"][0])


def test_purge_removes_our_folders_but_not_the_admins_keys_and_lists(machine):
    ours = ["var/cache/alfwrapper/a", "var/cache/private/alfwrapper-broker/a", "run/alfwrapper/a"]
    ours += ["run/systemd/system/alfwrapper-trial@.service"]
    ours += ["var/lib/alfwrapper/spent-tokens", "var/lib/alfwrapper/sets/office"]
    lists = ["var/lib/alfwrapper/feeds/web/bad.txt", "etc/alfwrapper/sets/office.set"]
    keys = ["etc/alfwrapper/laptop.key", "var/lib/alfwrapper/keys/phone"]
    for path in ours + lists:
        machine.write(path, "192.0.2.1\n")
    for path in keys:
        machine.run(f"alfwrapper keygen /{path}")
    assert "kept /etc/alfwrapper" in machine.run("apt-get --yes purge alfwrapper").stdout
    assert [path for path in ours + lists + keys if machine.has(path)] == lists + keys

    sh(f"cp -a /var/cache/alfwrapper {machine.root}/var/cache")  # It saves compiling.
    machine.run(f"cd /; rm {' '.join(lists + keys)}; dpkg -i /run/alfwrapper.deb; dpkg --purge alfwrapper")
    search = "find /etc /run /var/cache /var/lib /usr/lib/python3 /usr/lib/systemd -xdev -name '*alfwrapper*'"
    assert machine.run(search).stdout == "/run/alfwrapper.deb\n"
