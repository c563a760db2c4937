"""The recipes in the manual. Each starts with a comment that has its title, and ends at a blank line or its block's end."""

import re
from pathlib import Path


def recipe(title):
    pages = "".join(path.read_text() for path in (Path(__file__).parent.parent / "docs").glob("*.md"))
    (commands,) = re.findall(rf"^# {re.escape(title)}: .*\n((?:alfwrapper .*\n)+)", pages, re.MULTILINE)
    return commands
