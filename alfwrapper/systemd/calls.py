"""The Exec lines of a unit that start alfwrapper itself."""

from __future__ import annotations

import os
import shlex
from typing import NamedTuple

from ..files.ini import Line


class Call(NamedTuple):
    prefixes: str = ""  # Such as the + that asks for root.
    program: str = ""
    words: tuple[str, ...] = ()  # Our arguments. A flag's value is a word of its own, also after an equals sign.
    is_isolated: bool = True  # False for a Python that obeys its environment and working directory.

    def value(self, flag: str) -> str:
        own = self.words[: self.words.index("--")] if "--" in self.words else self.words
        return own[own.index(flag) + 1] if flag in own[:-1] else ""


def parse(line: Line) -> Call:
    """Empty, if the line starts something else."""
    try:
        first, *words = shlex.split(line.value)
    except ValueError:
        return Call()
    program, is_isolated = first.lstrip("-+!@:"), True
    options = words[: words.index("-m")] if "-m" in words else words
    is_module = words[len(options) :][:2] == ["-m", "alfwrapper"] and options in ([], ["-I"])
    if os.path.basename(program).startswith("python") and is_module:
        words, is_isolated = words[len(options) + 2 :], bool(options)
    elif words[:3] == ["-I", "-S", "-c"] and "alfwrapper.cli" in "".join(words[3:4]):  # As `protect` writes it.
        words = words[5:]
    elif program != "alfwrapper" and not (program.startswith(("/", "%h/")) and program.endswith("/alfwrapper")):
        return Call()
    split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return Call(first[: -len(program)], program, tuple(split), is_isolated)
