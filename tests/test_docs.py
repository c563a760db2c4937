"""The manual, held against the product."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from lab import PYTHON, ROOT, eventually, sh

from alfwrapper import cli
from alfwrapper.rules.table import RULES

PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")])
def test_transcripts_are_what_happens(lab, page):
    lab.neighbour("eth0")
    lab.write("bin/alfwrapper", f'#!/bin/sh\nexec {PYTHON} -m alfwrapper "$@"', 0o755)
    (lab.folder / "examples").symlink_to(lab.product / "examples")
    env = {"PATH": f"{lab.folder}/bin:{lab.environment['PATH']}"}
    for command, shown in re.findall(
        r"^\$ (.*\n(?:>.*\n)*)((?:[^$].*\n)*)", "".join(blocks(page, "console")), re.MULTILINE
    ):
        script = re.sub(r"\n> ?", "\n", command).strip()
        if script.endswith("&"):
            server = lab.popen(["sh", "-c", f"exec {script[:-1]}"], env)
            eventually(lambda: "hello.py" in sh(f"cat /proc/{server.pid}/comm"), 60)  # noqa: B023
            continue
        process = lab.popen(["sh", "-c", script], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        said = process.communicate(timeout=120)[0]
        assert process.returncode == 0, said
        assert said.startswith(shown[:-4]) if shown.endswith("...\n") else said == shown


def test_every_page_is_in_the_readme():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"].read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("docs/*.md"))


def test_every_page_that_the_source_names_exists():
    folders = ("alfwrapper", "benchmarks", "debian", "examples", "filters", "tests", "units")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    sources = [path for path in files if path.suffix != ".pyc"]
    named = {(page, path) for path in sources for page in re.findall(rb"\bdocs/([a-z-]+\.md)", path.read_bytes())}
    assert named and [(page, path) for page, path in named if page.decode() not in PAGES] == []


def test_commands_that_need_systemd_parse():
    """The guests run their like."""
    lines = [
        line.removeprefix("sudo ") for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()
    ]
    commands = [
        shlex.split(re.split(" [>&]", line)[0], comments=True)[1:] for line in lines if line.startswith("alfwrapper ")
    ]
    assert len(commands) > 3
    for verb, *words in commands:
        cli.parser_for(verb).parse_args(words)


def test_rules_page_agrees_with_the_table():
    rows = re.findall(r"^\| `(--[a-z-]+).*?` \| `(\w+)=.*?` \| (.*) \|$", PAGES["rules.md"].read_text(), re.MULTILINE)
    assert rows == [(rule.flag, rule.key, rule.help) for rule in RULES.values()]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_hook_that_users_copy_is_a_sockets_and_has_time_to_compile():
    shipped = [
        *ROOT.glob("examples/*/*"),
        *ROOT.glob("units/drop-ins/*"),
        *ROOT.glob("alfwrapper/cli/manuals/man/*.rst"),
    ]
    hook = r"^[ >]*(.*)\n[ >]*ExecStart(Pre|Post)=\S*alfwrapper attach --unit"
    found = [
        (path.name, *match)
        for path in [*PAGES.values(), *filter(Path.is_file, shipped)]
        for match in re.findall(hook, path.read_text(), re.MULTILINE)
    ]
    assert len(found) > 5
    for name, line_above, stage in found:
        assert (stage, line_above) == ("Post", "TimeoutSec=10min"), name


def test_commands_in_tables_parse():
    commands = re.findall(r"`alfwrapper ([^`]*--[^`]*)`", PAGES["guide.md"].read_text())
    assert len(commands) > 8
    for verb, *words in map(shlex.split, commands):
        cli.parser_for(verb).parse_args(words)
