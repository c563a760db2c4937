"""What the .deb and `alfwrapper install` put on a machine."""

import re

import pytest
from guest_scene import ALLOWED, EXAMPLES

COPY = """
    mkdir {0}
    cp -a /usr/lib/python3/dist-packages/alfwrapper {0}/
    cd {0}
"""


def faults_in(scene, paths):
    # The instance of a companion or its clean-up must be a unit's name, and what systemd-analyze makes up is none.
    units = re.sub(r"(alfwrapper(-cleanup)?@)\.", r"\1ssh.service.", " ".join(paths))
    return scene.output(f"systemd-analyze verify {units} 2>&1")


def test_systemd_finds_no_fault_in_any_unit(scene):
    shipped = scene.output(
        "dpkg --listfiles alfwrapper | grep -E '[.](socket|service|path|timer)$' | grep -v '/systemd/user/'"
    ).split()
    assert sum(path.startswith(EXAMPLES) for path in shipped) >= 14 and len(shipped) >= 19
    assert faults_in(scene, shipped) == ""


@pytest.mark.only_on("debian13")
def test_man_pages_render_without_warnings(scene):
    for page, word in (("1 alfwrapper", "protect"), ("5 alfwrapper.rules", "KnockKeyFile=")):
        result = scene.run(f"man --warnings {page}")
        assert word in result.stdout and result.stderr == ""


@pytest.mark.only_on("debian13")
def test_completion_knows_verbs_and_flags(scene):
    completed = scene.output("""
        test -s /usr/share/zsh/vendor-completions/_alfwrapper
        . /usr/share/bash-completion/completions/alfwrapper
        COMP_WORDS=(alfwrapper pro); COMP_CWORD=1; _alfwrapper; echo "${COMPREPLY[@]}"
        COMP_WORDS=(alfwrapper protect --un); COMP_CWORD=2; _alfwrapper; echo "${COMPREPLY[@]}"
    """)
    assert completed.split() == ["protect", "--undo"]


@pytest.mark.only_on("debian12")
def test_install_refuses_code_that_a_user_can_write(scene):
    scene.afterwards("rm -r /opt/loose")
    scene.run(COPY.format("/opt/loose") + "chown alice alfwrapper/cli/run.py")
    result = scene.run("cd /opt/loose; python3 -m alfwrapper install", check=False)
    assert result.returncode == 2 and "/opt/loose/alfwrapper/cli/run.py: a user can write this" in result.stderr
    scene.run("test ! -e /usr/local/bin/alfwrapper")


@pytest.mark.last
@pytest.mark.only_on("debian13")
def test_install_works_without_the_deb(scene):
    scene.run(COPY.format("/opt/own") + "ALFWRAPPER_FORCE_REMOVE=1 dpkg --remove alfwrapper")
    scene.run("cd /opt/own; python3 -m alfwrapper install")
    assert scene.output("man --where alfwrapper").startswith("/usr/local/")
    assert faults_in(scene, scene.output("ls -d /usr/local/lib/systemd/system/alfwrapper[-@]*").split()) == ""
    scene.broker()
    assert scene.status(scene.as_alice) == {}
    broker = scene.show("alfwrapper-broker.service", "InvocationID")
    scene.run("cd /opt/own; python3 -m alfwrapper install")
    assert scene.show("alfwrapper-broker.service", "InvocationID") not in ("", broker)

    scene.web(rules="", hook="", wrapper="")
    scene.run(f"alfwrapper protect web.socket --allow {ALLOWED}")
    scene.assert_filtered()
