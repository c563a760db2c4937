"""The recipes in the manual. Each is the run of commands below a comment that starts with its title."""

import re
from pathlib import Path


def recipe(title):
    pages = "".join(path.read_text() for path in (Path(__file__).parent.parent / "docs").glob("*.md"))
    (commands,) = re.findall(rf"^# {re.escape(title)}: .*\n((?:alfwrapper .*\n)+)", pages, re.MULTILINE)
    return commands
