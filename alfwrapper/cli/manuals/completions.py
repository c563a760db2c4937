"""Completion for bash and zsh, which shtab generates from the verbs' parsers."""

from __future__ import annotations

import argparse
import shlex

import shtab

from .. import VERBS, parser_for

# `-o default` completes file names wherever shtab has nothing to offer.
# Debian 12's shtab 1.5.5 also leaks its variables, and offers only the first of several choices.
_BASH_ENTRY = """
_alfwrapper() {
    local prefix word_index current_action word=${COMP_WORDS[COMP_CWORD]}
    _shtab_alfwrapper || true
    local choices="${current_action}_choices[*]"
    if [[ $current_action && $word != -* ]]; then
        mapfile -t COMPREPLY < <(compgen -W "${!choices}" -- "$word")
    fi
}
complete -o default -F _alfwrapper alfwrapper
"""

# shtab's own zsh script would offer each rule only once, and no file names. So zsh asks the bash script.
_ANSWER_ZSH = 'COMP_CWORD=$1; shift; COMP_WORDS=("$@"); _alfwrapper; echo "${COMPREPLY[@]}"'
_ZSH = """#compdef alfwrapper
local script=SCRIPT
local -a offered=($(bash -c "$script" bash $((CURRENT - 1)) "${words[@]}"))
compadd -a offered || _files
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("alfwrapper")
    parser.add_argument("--version", action="store_true", help="print the version")
    verbs = parser.add_subparsers()
    for verb, summary in VERBS.items():
        verbs.add_parser(verb, parents=[parser_for(verb)], add_help=False, help=summary)
    return parser


def bash() -> str:
    return f"{shtab.complete(_parser(), 'bash')}\n{_BASH_ENTRY}"


def zsh() -> str:
    return _ZSH.replace("SCRIPT", shlex.quote(bash() + _ANSWER_ZSH))
