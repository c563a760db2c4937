"""Man pages and shell completion, made from the parsers and the rules table, so they cannot disagree."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from ..rules.table import RULES

Parsers = dict[str, argparse.ArgumentParser]

_MEANING = (
    "With Interface= or MAC=, a packet must match them.",
    "Live entries come first, then configured ones. Within each, the longest prefix decides, and on a tie Deny wins.",
    "An address that nothing lists passes if it holds a knock grant. Otherwise it is dropped when the rules have any "
    "Allow, AllowFile or knock, and passes when they have none. In XDP it always passes.",
    "Rate= applies to what has passed so far.",
    "Your own filter runs last, and on every packet. The rest does not judge an established TCP connection again.",
)
_SEE_ALSO = ".SH SEE ALSO\n.BR {},\n.BR systemd.socket (5),\nand the guides in alfwrapper's docs folder.\n"


def _roff(text: str) -> str:
    return "\\&" + text.replace("%%", "%").replace("\\", "\\e").replace("-", "\\-")


def _item(term: str, meaning: str) -> str:
    return f".TP\n\\fB{_roff(term)}\\fR\n{_roff(meaning)}\n"


def _options(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    return (action for action in parser._actions if action.help != argparse.SUPPRESS and action.dest != "help")


def command_page(parsers: Parsers) -> str:
    text = ".TH ALFWRAPPER 1\n.SH NAME\nalfwrapper \\- the firewall that belongs to the application\n"
    text += ".SH DESCRIPTION\nFilters a program's listening sockets in the kernel. RULES are the flags in\n"
    text += ".BR alfwrapper.rules (5).\n.SH COMMANDS\n"
    rule_flags = {rule.flag for rule in RULES.values()}
    for verb, parser in parsers.items():
        text += f".SS {_roff(verb or 'FILTER.c')}\n"
        for usage in str(parser.usage).splitlines():
            text += f".B {_roff(usage.strip() % {'prog': parser.prog})}\n.br\n"
        text += f"{_roff(str(parser.description))}\n"
        for action in _options(parser):
            if not rule_flags.intersection(action.option_strings):
                text += _item(" ".join([*action.option_strings, str(action.metavar or "")]).strip(), str(action.help))
    text += ".SH EXIT STATUS\n0 for success, and 2 or more for an error. explain gives 0 for a pass and 1 for a drop.\n"
    return text + _SEE_ALSO.format("alfwrapper.rules (5)")


def rules_page() -> str:
    text = ".TH ALFWRAPPER.RULES 5\n.SH NAME\nalfwrapper.rules \\- who may reach a socket\n.SH DESCRIPTION\n"
    text += "Rules are flags, or keys in a \\-\\-rules file or in the [X\\-Alfwrapper] section of a socket unit.\n"
    text += "Repeated keys add up, and an empty value clears a key.\n.SH RULES\n"
    for rule in RULES.values():
        text += _item(f"{rule.key}={rule.value or 'yes'}, {rule.flag} {rule.value}".strip(), rule.help)
    text += ".SH MEANING\n" + "".join(f".IP {number}. 4\n{_roff(step)}\n" for number, step in enumerate(_MEANING, 1))
    return text + _SEE_ALSO.format("alfwrapper (1)")


def _words(parsers: Parsers) -> Iterator[tuple[str, str]]:
    for verb, parser in parsers.items():
        options = list(_options(parser))
        words = [word for action in options for word in action.option_strings or action.choices or ()]
        if verb:
            yield verb, " ".join(["--help", *words])


def bash_completion(parsers: Parsers) -> str:
    cases = "".join(f"        {verb}) words='{words}' ;;\n" for verb, words in _words(parsers))
    return f"""_alfwrapper() {{
    local words= current=${{COMP_WORDS[COMP_CWORD]}}
    if ((COMP_CWORD == 1)); then
        words='{" ".join(filter(None, parsers))}'
    elif [[ $current == -* || $COMP_CWORD == 2 && ${{COMP_WORDS[1]}} == xdp ]]; then
        case ${{COMP_WORDS[1]}} in
{cases}        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -o default -F _alfwrapper alfwrapper
"""


def zsh_completion(parsers: Parsers) -> str:
    cases = "".join(f"    {verb}) compadd -- {words} || _files ;;\n" for verb, words in _words(parsers))
    verbs = " ".join(filter(None, parsers))
    return f"#compdef alfwrapper\n((CURRENT == 2)) && {{ compadd {verbs}; return }}\ncase $words[2] in\n{cases}esac\n"
