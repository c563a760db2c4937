import shutil
import subprocess
import sys

import pytest
from lab import PORT, PYTHON, ROOT, sh


def test_demo_runs():
    said = subprocess.run([ROOT / "examples/demo"], check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout
    assert [line.split()[2] for line in said.splitlines() if "client" in line] == ["ANSWERED", "DROPPED", "ANSWERED"]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_install_into_a_plain_venv_works_outside_the_checkout(lab, route):
    source, venv = lab.folder / "source", lab.folder / "venv"
    for name in ("alfwrapper", "filters", "units"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    sh(f"cp {ROOT}/setup.py {ROOT}/pyproject.toml {source}")
    if route == "git":
        sh(f"cd {source}; git init -q; git add .; git -c user.name=test -c user.email=t@t.invalid commit -qm t")
    origin = f"git+file://{source}" if route == "git" else source
    sh(f"{PYTHON} -m pip -q wheel --no-index --no-build-isolation -w {lab.folder} {origin}; rm -rf {source}")
    sh(f"{PYTHON} -m venv {venv}; {venv}/bin/pip -q install --no-index {lab.folder}/*.whl")

    command, env = venv / "bin/alfwrapper", {"PYTHONPATH": ""}
    cold = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs x /var/cache/alfwrapper; exec "$@"', "sh"]
    for words in (
        ["run", "--listen", PORT, "--allow", "::1", "--interface", "lo", "--"],
        ["--set", "allow6,0,::1", "subnets.c"],
    ):
        process = lab.popen([*cold, command, *words, "echo", "started"], env, stdout=subprocess.PIPE)
        assert process.communicate(timeout=120)[0] == "started\n"
    assert list(venv.glob("lib/*/site-packages/alfwrapper/units/fail2ban/alfwrapper.conf"))


def test_start_up_imports_nothing_slow(lab):
    words = ["-m", "alfwrapper", "run", "--listen", PORT, "--allow", "::1", "--", "true"]
    lab.ok(*words[2:])
    process = lab.popen([sys.executable, "-S", "-X", "importtime", *words], stderr=subprocess.PIPE)
    imported = {line.split("|")[-1].strip() for line in process.communicate()[1].splitlines()}
    assert "alfwrapper.bpf.loader" in imported
    assert not imported & {"bcc", "subprocess", "tempfile", "shutil", "dataclasses", "ipaddress", "difflib", "logging"}
