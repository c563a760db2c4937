"""The man pages. docutils builds them from the sources in man/, with each verb's help and the rules table filled in."""

from __future__ import annotations

import argparse
import re
from functools import partial
from pathlib import Path
from string import Template

from docutils.core import publish_string

from ... import __version__
from ...rules.table import RULES
from .. import VERBS, parser_for

# Wide enough that --help gives each option one line.
_UNWRAPPED = partial(argparse.RawDescriptionHelpFormatter, max_help_position=1000, width=100_000)


def _literal(text: str) -> str:
    """Escapes whatever reStructuredText could read as markup."""
    return re.sub(r"([^\w\s]|_)", r"\\\1", text)


def _definition(term: str, meaning: str) -> str:
    return f"**{_literal(term)}**\n    {_literal(meaning)}\n"


def _usage(parser: argparse.ArgumentParser) -> str:
    forms = parser.format_usage().removeprefix("usage:").strip().splitlines()
    return "".join(f"{_literal(form.strip())}\n\n".replace("alfwrapper", "**alfwrapper**", 1) for form in forms)


def _command(verb: str) -> str:
    parser = parser_for(verb)
    parser.formatter_class = _UNWRAPPED
    documented_elsewhere = {"-h,", *(rule.flag for rule in RULES.values())}
    options = re.findall(r"^  (\S.*?)  +(\S.*)$", parser.format_help().removesuffix(f"{parser.epilog}\n"), re.MULTILINE)
    definitions = [_definition(*option) for option in options if option[0].split()[0] not in documented_elsewhere]
    title = verb or "FILTER.c"
    paragraphs = [f"{title}\n{'-' * max(len(title), 4)}", _usage(parser), _literal(parser.description or "")]
    epilog = "".join(f"| {_literal(line)}\n" for line in (parser.epilog or "").splitlines())
    return "\n\n".join([*paragraphs, "".join(definitions), epilog])


def pages() -> dict[str, str]:
    """Each page's roff, by file name."""
    verbs = (*VERBS, "")
    parts = {
        "version": __version__,
        "synopsis": "".join(_usage(parser_for(verb)) for verb in verbs),
        "commands": "\n\n".join(map(_command, verbs)),
        "rules": "".join(
            _definition(f"{rule.key}={rule.value or 'yes'}, {rule.flag} {rule.value}".strip(), rule.help)
            for rule in RULES.values()
        ),
    }
    settings = {"halt_level": 2, "output_encoding": "unicode", "traceback": True, "_disable_config": True}
    return {
        path.stem: publish_string(
            Template(path.read_text("utf-8")).substitute(parts), writer_name="manpage", settings_overrides=settings
        ).replace("\n.ft C\n", "\n.ft CR\n")  # Older docutils names a font that groff 1.23 no longer has.
        for path in sorted(Path(__file__).with_name("man").glob("*.rst"))
    }
