"""Finding the right verb: the overview, `help VERB`, and the verbs of other firewalls."""

import re
import shlex

import pytest

from alfwrapper import cli


def test_overview_has_each_verb_once_under_its_job(lab):
    jobs = dict(re.findall(r"(?m)^([A-Z].*):\n((?:  \w.*\n)+)", lab.ok("--help")))
    assert re.findall(r"(?m)^  (\w+)", "".join(jobs.values())) == list(cli.VERBS)
    assert "  explain " in jobs["Find out what happens"] and lab.ok("help") == lab.ok("--help")


def test_help_with_a_verb_is_that_verbs_help(lab):
    assert lab.ok("help", "protect") == lab.ok("protect", "--help") != lab.ok("--help")
    assert "did you mean protect?" in lab.fails("help", "protcet")
    assert "alfwrapper deny" in lab.fails("help", "ban")


@pytest.mark.parametrize(
    ("guess", "verb"),
    [
        ("unprotect", "protect --undo"),
        ("list", "show"),
        ("enable", "protect UNIT"),
        ("ban", "deny"),
        ("unban", "forget"),
        ("delete", "protect TARGET --remove"),
    ],
)
def test_a_guessed_verb_points_to_a_command_that_parses(lab, guess, verb):
    command = re.search(r"`alfwrapper (.*?)`", lab.fails(guess, "web", "192.0.2.7"))[1]
    assert command.startswith(verb)
    first, *words = shlex.split(command.replace("RULES", "--allow ::1"))
    cli.parser_for(first).parse_args(words)
