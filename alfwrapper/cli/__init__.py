"""The table of verbs. Each has a file here, with arguments(parser) and execute(options), imported when it runs."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..errors import CompileError, Error, printable, say

_JOBS = {
    "Set rules": {
        "protect": "set or change the rules of a service, a container or the machine",
        "show": "print the rules in force, in the form that `protect --rules` takes",
        "check": "check rules without loading them",
        "reload": "read a filter's rules again, and swap them in",
        "update": "fetch the sets that are due, and reload the filters that use them",
    },
    "Find out what happens": {
        "status": "show the running filters",
        "audit": "list every listener, and find open ports and rules that are not in force",
        "explain": "say which rule decides for an address, and how to let it in",
        "watch": "follow drops and grants as they happen",
        "test": "play a packet capture through rules, and show each verdict",
    },
    "Ban and admit, without changing the rules": {
        "deny": "keep a prefix out, at once",
        "allow": "let a prefix in, at once",
        "forget": "remove a live entry or a grant",
    },
    "Knock": {
        "keygen": "make a key for signed knocks",
        "knock": "knock, and confirm that the port opened",
    },
    "Filter a program or an interface by hand": {
        "run": "start a program behind a filter",
        "attach": "filter a unit, a cgroup, or the sockets of a running program",
        "detach": "take a filter off a cgroup or an interface",
        "xdp": "attach or detach a block list on an interface",
        "map": "read and change the maps of a running C filter",
    },
    "Set up": {
        "doctor": "say what this machine supports and lacks",
        "install": "put units, man pages and completions under /usr/local",
        "broker": "load filters for users without privilege (systemd starts this)",
    },
}
VERBS = {verb: summary for verbs in _JOBS.values() for verb, summary in verbs.items()}
# The verbs of other firewalls, and what does their job here.
_GUESSES = {
    "unprotect disable reset undo stop": "to take the rules off a target, run `alfwrapper protect --undo TARGET`",
    "list ls rules export save": "`alfwrapper show` prints the rules, and `alfwrapper status` the filters and bans",
    "close default": "to close every port that has no rules of its own, run `alfwrapper protect --machine`",
    "enable": "`alfwrapper protect UNIT RULES` filters a service, and `alfwrapper protect --machine` closes the rest",
    "ban block drop": "to ban an address, run `alfwrapper deny NAME ADDRESS`",
    "unban unblock": "to lift a ban, run `alfwrapper forget NAME ADDRESS`",
    "delete del remove rm": "`alfwrapper protect TARGET --remove RULES` removes a rule, and `alfwrapper forget` a ban",
    "add insert open": "to add a rule, run `alfwrapper protect TARGET --add RULES`",
    "restore import": "to put back what `show` printed, run `alfwrapper protect --rules FILE`",
    "limit": "to limit each client, run `alfwrapper protect TARGET --add --rate N/TIME`",
    "log logs logging": "`alfwrapper watch` follows drops, and `protect TARGET --add --log` puts them in the journal",
    "confirm keep": "to keep the rules that are on trial, run `alfwrapper protect --confirm TARGET`",
    "diff": "to see a change without making it, run `alfwrapper protect TARGET --diff RULES`",
    "why": "to see why a client is blocked, run `alfwrapper explain ADDRESS --port PORT`",
    "machine container containers": "`alfwrapper help protect` covers the machine and containers",
    "version": "run `alfwrapper --version`",
}
_HELP = ("-h", "--help", "help")
_ON_ANY_SYSTEM = ("knock", "keygen")
_TAKE_LISTS = ("allow", "deny", "forget", "map", "update")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30, width=100)  # Asking the terminal would import shutil.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see `{self.prog} --help`")


def parser_for(verb: str) -> argparse.ArgumentParser:
    """The empty verb is the form that starts with a C file."""
    if sys.platform != "linux" and verb not in _ON_ANY_SYSTEM:
        raise Error(f"{verb or 'a filter'} needs Linux; on this system there are only {' and '.join(_ON_ANY_SYSTEM)}")
    description = f"{VERBS[verb][0].upper()}{VERBS[verb][1:]}." if verb else "Start a program behind a C filter."
    parser = _Parser(
        f"alfwrapper {verb}".strip(), description=description, formatter_class=_Formatter, allow_abbrev=False
    )
    command = import_module(f"{__package__}.{verb or 'wrap'}")
    command.arguments(parser)
    parser.set_defaults(execute=command.execute)
    return parser


def _overview() -> str:
    parts = ["usage: alfwrapper VERB ...\n       alfwrapper help VERB\n"]
    is_linux = sys.platform == "linux"
    for job, verbs in _JOBS.items():
        if is_linux or verbs.keys() <= set(_ON_ANY_SYSTEM):
            parts.append(f"{job}:\n" + "".join(f"  {verb:9}{summary}\n" for verb, summary in verbs.items()))
    return "\n".join([*parts, parser_for("").format_help() if is_linux else "The other verbs need Linux.\n"])


def _unknown(word: str) -> Error:
    from difflib import get_close_matches

    for guesses, advice in _GUESSES.items():
        if word.lower() in guesses.split():
            return Error(f"{word}: no such verb; {advice}")
    likely = get_close_matches(word.lower(), VERBS, 1)
    return Error(f"{word}: no such verb; " + (f"did you mean {likely[0]}?" if likely else "see `alfwrapper --help`"))


def _dispatch(words: list[str]) -> int:
    if len(words) > 1 and words[0] in _HELP and words[1] not in _HELP:
        if words[1] not in VERBS:
            raise _unknown(words[1])
        print(parser_for(words[1]).format_help(), end="")
        return 0
    if not words or words[0] in _HELP:
        print(_overview(), end="", file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    if words[0] == "--version":
        print(f"alfwrapper {__version__}")
        return 0
    verb = words.pop(0) if words[0] in VERBS else ""
    if not verb and words[0].isalpha() and not os.path.isfile(words[0]):
        raise _unknown(words[0])
    # Importing makes little garbage, and searching the modules for it, then and at exit, takes a tenth of the start.
    gc.disable()
    parser = parser_for(verb)
    gc.freeze()
    gc.enable()
    # argparse gives a list of positional arguments nothing if a flag comes first, as in `deny web --kill ADDRESS`.
    options = parser.parse_intermixed_args(words) if verb in _TAKE_LISTS else parser.parse_args(words)
    status: int = options.execute(options) or 0
    sys.stdout.flush()
    return status


def _fill_standard_descriptors() -> None:
    """Where one is closed, a map would take its number, and the program would get it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115


def main() -> int:
    _fill_standard_descriptors()
    try:
        return _dispatch(sys.argv[1:])
    except CompileError as error:
        for line in f"alfwrapper: {error}".splitlines():  # Once that verb is imported, `map` is its module here.
            print(printable(line), file=sys.stderr)
    except Error as error:
        say(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        say(
            f"{error.filename}: {error.strerror}"
            if error.filename
            else f"{error.strerror or error}; see `alfwrapper doctor`"
        )
    except MemoryError:
        say("out of memory; use shorter lists, or raise the limit")
    except KeyboardInterrupt:
        return 130
    return 2
