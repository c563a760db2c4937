"""The man pages and the shell completions."""

import subprocess

from lab import sh

from alfwrapper import cli
from alfwrapper.packaging import staging
from alfwrapper.rules.table import RULES


def test_help_and_man_page_agree_with_the_table(tmp_path):
    staging.write(tmp_path, staging.files("units", "share", "alfwrapper"))
    manuals = [
        sh(f"MANWIDTH=400 LC_ALL=C man --warnings -l {page} 2>&1") for page in sorted(tmp_path.glob("share/man/*/*"))
    ]
    assert "warning" not in "".join(manuals) and all(f"alfwrapper {verb}" in manuals[0] for verb in cli.VERBS)
    usage = " ".join(cli.parser_for("check").format_help().split())
    for rule in RULES.values():
        assert f"{rule.key}=" in manuals[1] and rule.help in manuals[1] and rule.flag in usage

    script = "source share/bash-completion/*/*; COMP_WORDS=(alfwrapper run --allow-); COMP_CWORD=2; _alfwrapper"
    assert subprocess.check_output(["bash", "-c", f"{script}; echo $COMPREPLY"], cwd=tmp_path) == b"--allow-file\n"
