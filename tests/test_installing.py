import os
import shlex
import subprocess
import sys
import zipfile

import wheels
from lab import NOBODY, PORT, PYTHON, ROOT, as_user, sh
from planted import assert_ignores_what_is_planted

COMMAND = "/usr/local/bin/alfwrapper"
COLD = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs -o mode=755 x /var/cache/alfwrapper; exec "$@"', "sh"]
NO_COMPILER = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs x /usr/lib/python3/dist-packages/bcc; exec "$@"', "sh"]


def test_demo_passes_with_a_cold_cache_on_one_busy_processor(lab):
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    lab.popen([*pinned, "timeout", "1200", "sh", "-c", "while [ -e /proc/$PPID ]; do :; done"])
    command = [*pinned, *COLD, ROOT / "examples/demo"]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout
    verdicts = [line.split()[2] for line in said.splitlines() if "client" in line]
    assert verdicts == ["ANSWERED", "DROPPED", "ANSWERED"]


def test_install_from_git_gets_the_same_wheel(tmp_path, wheel):
    def contents(path):
        with zipfile.ZipFile(path) as archive:
            files = (each for each in archive.infolist() if not each.filename.endswith("/RECORD"))
            return path.name, {each.filename: (each.external_attr, archive.read(each)) for each in files}

    assert contents(wheels.build(tmp_path, from_git=True)) == contents(wheel)


def test_install_into_a_plain_venv_works_outside_the_checkout(lab, wheel):
    venv = wheels.install(wheel, lab.folder / "venv")

    command, env = venv / "bin/alfwrapper", {"PYTHONPATH": ""}
    for words in (
        ["run", "--listen", PORT, "--allow", "::1", "--interface", "lo", "--"],
        ["--set", "allow6,0,::1", "subnets.c"],
    ):
        process = lab.popen([*COLD, command, *words, "echo", "started"], env, stdout=subprocess.PIPE)
        assert process.communicate(timeout=120)[0] == "started\n"
    (lab.folder / "linked").symlink_to(command)  # As pipx has it.
    assert_ignores_what_is_planted(lab, lab.folder / "linked")
    assert list(venv.glob("lib/*/site-packages/alfwrapper/units/fail2ban/alfwrapper.conf"))

    (installed,) = venv.glob("lib/*/site-packages/alfwrapper")
    for name, copy in (("alfwrapper", installed), ("filters", installed / "filters"), ("units", installed / "units")):
        files = [path for path in (ROOT / name).rglob("*") if path.is_file() and path.suffix != ".pyc"]
        assert [path for path in files if not (copy / path.relative_to(ROOT / name)).exists()] == []

    # The venv has neither docutils nor shtab, so these come from the wheel.
    script = f"""
        mount -t tmpfs -o mode=755 x /usr/local
        for folder in /etc/fail2ban /etc/systemd; do test ! -d $folder || mount -t tmpfs x $folder; done
        {command} install >/dev/null
        man -M /usr/local/share/man 5 alfwrapper.rules | grep -c KnockKeyFile=FILE
        grep -l protect /usr/local/share/man/man1/* /usr/local/share/*sh*/*/*alfwrapper | wc -l
        /usr/local/bin/alfwrapper explain ::1 --allow ::1 >/dev/null
    """
    process = lab.popen(["unshare", "-m", "sh", "-ec", script], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert (process.communicate(timeout=120)[0], process.returncode) == ("1\n3\n", 0)


def test_protected_units_outlive_pip_uninstall_and_guard_the_removal(lab, etc, wheel):
    venv = wheels.install(wheel, lab.folder / "venv")
    sh("mount -t tmpfs -o mode=755 x /usr/local")
    lab.callback(sh, "umount /usr/local")
    (packages,) = venv.glob("lib/*/site-packages")
    start = "import sys; sys.path.append(sys.argv.pop(1)); from alfwrapper.cli import main; sys.exit(main())"
    hook = f'[Socket]\nExecStartPost=+{venv}/bin/python -I -S -c "{start}" {packages} attach --unit %n\n'
    notice = "# Written by `alfwrapper protect`. `alfwrapper protect --undo` removes it.\n# Format 2\n"
    etc("systemd/system/web.socket", "[Socket]\nListenStream=80\n")
    drop_in = etc("systemd/system/web.socket.d/alfwrapper.conf", f"{notice}{hook}[X-Alfwrapper]\nAllow=::1\n")
    by_hand = etc("systemd/system/mine.service", f"[Service]\nExecStart={venv}/bin/alfwrapper run -- true\n")

    def run(*command):
        process = lab.popen(command, {"PYTHONPATH": ""}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, umask=0o077)
        return process.communicate(timeout=300)[0], process.returncode

    said, status = run(venv / "bin/alfwrapper", "install")
    assert status == 0 and said.count("warning") == 1 and f"{by_hand}: this unit would not start after" in said, said
    (packages / "alfwrapper/__init__.py").write_text('__version__ = "99"\n')
    # With a compiler, the new version would spend long on compiling every stock filter again.
    assert run(*NO_COMPILER, venv / "bin/alfwrapper", "install")[1] == 0
    assert run(COMMAND, "--version")[0] == "alfwrapper 99\n"
    assert len(os.listdir("/usr/local/lib/alfwrapper")) == 2
    sh(f"{wheels.pip_in(venv)} uninstall --yes alfwrapper; rm -rf {venv}")

    command = shlex.split(drop_in.read_text().partition("ExecStartPost=+")[2].partition(" attach ")[0])
    assert run(*command, "check", "--unit", "web") == ("Allow=::1\nok\n", 0)
    assert run(*COLD, *command, "run", "--listen", PORT, "--allow", "::1", "--", "echo", "started") == ("started\n", 0)
    assert run(*as_user(NOBODY), COMMAND, "explain", "::1", "--allow", "::1")[1] == 0

    before = sh("find /usr/local -type f")
    said, status = run(COMMAND, "install", "--remove")
    assert status == 2 and str(drop_in) in said and str(by_hand) in said and sh("find /usr/local -type f") == before
    sh(f"rm {drop_in} {by_hand}")
    assert run(COMMAND, "install", "--remove")[1] == 0 and sh("find /usr/local ! -type d") == ""


def test_wheel_builds_without_the_manual_tools_and_can_knock(lab):
    source, venv = wheels.copy_source(lab.folder), lab.folder / "venv"
    sh(f"{PYTHON} -m venv --without-pip {venv}")
    (packages,) = venv.glob("lib/*/site-packages")
    for tool in ("pip", "wheel*", "setuptools*", "pkg_resources", "_distutils_hack"):
        sh(f"ln -s /usr/lib/python3/dist-packages/{tool} {packages}")
    sh(f"PYTHONPATH= {venv}/bin/python -m pip -q install --no-index --no-build-isolation {source}")
    assert not (packages / "alfwrapper/cli/manuals/built").exists()
    lab.serve("--knock-key", lab.key())
    words = [venv / "bin/alfwrapper", "knock", "::1", PORT, "--key", "laptop.key"]
    assert lab.popen(words, {"PYTHONPATH": ""}).wait(timeout=120) == 0


def test_install_for_one_user_finds_its_package(lab):
    pip = f"{PYTHON} -m pip -q install --user --break-system-packages --no-index --no-build-isolation"
    sh(f"PYTHONPATH= PYTHONUSERBASE={lab.folder}/base {pip} --no-warn-script-location {wheels.copy_source(lab.folder)}")
    assert_ignores_what_is_planted(lab, lab.folder / "base/bin/alfwrapper")


def test_start_up_imports_nothing_slow(lab):
    words = ["-m", "alfwrapper", "run", "--listen", PORT, "--allow", "::1", "--", "true"]
    lab.ok(*words[2:])
    process = lab.popen([sys.executable, "-S", "-X", "importtime", *words], stderr=subprocess.PIPE)
    imported = {line.split("|")[-1].strip() for line in process.communicate()[1].splitlines()}
    assert "alfwrapper.bpf.loader" in imported
    slow = {"bcc", "subprocess", "tempfile", "shutil", "dataclasses", "ipaddress", "difflib", "logging", "hashlib"}
    assert not imported & slow
