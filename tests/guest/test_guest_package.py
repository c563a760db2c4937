"""What the .deb puts on a machine."""

import re

import pytest
from guest_scene import EXAMPLES


def faults_in(scene, paths):
    # The instance of a companion or its clean-up must be a unit's name, and what systemd-analyze makes up is none.
    units = re.sub(r"(alfwrapper(-cleanup)?@)\.", r"\1ssh.service.", " ".join(paths))
    pages = f"grep -ho 'man:[^ ]*' {' '.join(paths)} | sort -u | cut -c5- | xargs man --where >/dev/null"
    # systemd-analyze would render each page again for each unit.
    return scene.output(f"{pages}; systemd-analyze verify --man=no {units} 2>&1")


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
