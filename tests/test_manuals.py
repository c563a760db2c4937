"""The man pages and the shell completions."""

import re
import shlex
import subprocess

import pytest
from lab import ROOT, sh

from alfwrapper import cli
from alfwrapper.cli.manuals import generated
from alfwrapper.packaging import staging
from alfwrapper.rules.model import Place
from alfwrapper.rules.table import RULES

COMMANDS, KEYS = "alfwrapper.1", "alfwrapper.rules.5"


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    staging.write(folder, staging.files("units", "share", "alfwrapper", generated.files()))
    return folder


@pytest.fixture(scope="module")
def manuals(staged):
    pages = staged.glob("share/man/*/*")
    return {page.name: sh(f"MANWIDTH=400 LC_ALL=C man --warnings -l {page} 2>&1") for page in pages}


def test_help_and_man_page_agree_with_the_table(manuals):
    assert "warning:" not in "".join(manuals.values())
    assert all(f"alfwrapper {verb}" in manuals[COMMANDS] for verb in cli.VERBS)
    for rule in RULES.values():
        usage = cli.parser_for("protect" if rule.places == Place.MACHINE else "check").format_help()
        assert f"{rule.key}=" in manuals[KEYS] and rule.help in manuals[KEYS] and rule.flag in usage


def test_each_verb_has_all_its_options_in_the_man_page(manuals):
    sections = dict(re.findall(r"^   (\w+)\n((?:\n|       .*\n)*)", manuals[COMMANDS], re.MULTILINE))
    for verb in cli.VERBS:
        flags = set(re.findall(r"^  (--[\w-]+|-\d)", cli.parser_for(verb).format_help(), re.MULTILINE))
        listed = set(re.findall(r"^       (-[\w-]+)", sections[verb], re.MULTILINE))
        assert listed == flags - {rule.flag for rule in RULES.values()}, verb


def test_man_pages_have_the_usual_sections(manuals):
    for page in manuals.values():
        assert {"NAME", "DESCRIPTION", "SEE ALSO"} <= set(page.splitlines())
    for name in (COMMANDS, KEYS):
        assert {"SYNOPSIS", "EXIT STATUS", "FILES", "EXAMPLES"} <= set(manuals[name].splitlines())


def test_each_man_page_is_named_somewhere_and_each_that_is_named_exists(manuals):
    text = "".join([manuals[COMMANDS], *(page.read_text() for page in ROOT.glob("docs/*.md"))])
    assert {".".join(each) for each in re.findall(r"\b(alfwrapper[.\w]*)\((\d)\)", text)} == set(manuals)


def test_example_commands_parse(manuals):
    examples = manuals[COMMANDS].partition("\nEXAMPLES\n")[2].replace("\\\n", "")
    commands = re.findall(r"^ {8,}alfwrapper (.*)", examples, re.MULTILINE)
    assert len(commands) > 10
    for verb, *words in map(shlex.split, commands):
        cli.parser_for(verb).parse_args(words)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run --allow-", ["--allow-file"]),
        ("pro", ["protect"]),
        ("", list(cli.VERBS)),
        ("xdp ", ["attach", "detach"]),
        ("xdp attach eth0 --mode g", ["generic"]),
        ("check --dry-run --allow ::1 --un", ["--unit"]),
        ("check --deny-file ", []),  # bash then completes file names.
    ],
)
def test_bash_completes(staged, line, expected):
    words = ["alfwrapper", *line.split(" ")]
    script = f"source share/bash-completion/*/*; COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}"
    script += '; _alfwrapper; echo "${COMPREPLY[@]}"; complete -p alfwrapper'
    offered, registration = subprocess.check_output(["bash", "-ec", script], cwd=staged, text=True).splitlines()
    assert offered.split() == expected and registration == "complete -o default -F _alfwrapper alfwrapper"


def test_zsh_completes_verbs_repeated_rules_and_files(staged):
    script = r"""
        zmodload zsh/zpty
        zpty shell zsh -f -i
        zpty -w shell 'fpath=($PWD/share/zsh/*(/) $fpath); autoload compinit; compinit -u -D'
        zpty -w shell 'alfwrapper() { print -r -- "ran:$*:" }'
        zpty -w shell $'alfwrapper chec\t--dry-run --allow-f\tunit\t --allow-f\tx'
        zpty -r shell seen '*ran:check*:*'
        print -r -- $seen
    """
    seen = subprocess.check_output(["zsh", "-fc", script], cwd=staged, text=True, timeout=60)
    assert "ran:check --dry-run --allow-file units --allow-file x:" in seen


def test_every_shipped_unit_is_staged(staged):
    def names(folder, pattern):
        return sorted(path.name for path in folder.glob(pattern))

    assert names(staged, "units/*") == names(ROOT, "units/alfwrapper[-@]*") != []
    assert names(staged, "lib/systemd/user/*") == names(ROOT, "units/user/*")
