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
        ("confirm", "protect --confirm"),
        ("undo", "protect --undo"),
        ("delete", "protect TARGET --remove"),
    ],
)
def test_a_guessed_verb_points_to_a_command_that_parses(lab, guess, verb):
    command = re.search(r"`alfwrapper (.*?)`", lab.fails(guess, "web", "192.0.2.7"))[1]
    assert command.startswith(verb)
    first, *words = shlex.split(command.replace("RULES", "--allow ::1"))
    cli.parser_for(first).parse_args(words)


def test_ufws_way_to_name_a_port_or_an_address_points_to_ours(lab):
    assert "protect --machine --add --port" in lab.fails("allow", "22/tcp")
    assert "a filter's name" in lab.fails("deny", "192.0.2.5")


def test_forgetting_an_address_inside_a_wider_ban_names_that_ban(lab):
    lab.serve("--allow", "any")
    lab.ok("deny", "web", "192.0.2.0/24", "--no-keep")
    assert "still banned as part of 192.0.2.0/24" in lab.run("forget", "web", "192.0.2.20").stderr
