"""What `protect` prints, and its one question."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress

from ..control.protect.base import Protected
from ..control.protect.changes import Outcome
from ..control.protect.target_names import CONTAINERS, as_typed
from ..errors import Error, printable, warn
from ..rules.items import Item
from ..rules.model import Policy, Setting

_FEW = 5


def _print_lines(*lines: str) -> None:
    print("\n".join(map(printable, lines)), flush=True)


def _subject(name: str) -> str:
    return name.replace("container:", "container ", 1)


def _difference(outcome: Outcome) -> list[str]:
    return [*(f"- {item}" for item in outcome.removed), *(f"+ {item}" for item in outcome.added)]


def print_closing(policy: Policy, given: list[Setting], is_json: bool) -> None:
    from ..enforce import openings
    from ..report import closing

    for line in closing.listing(policy, opened := openings.planned()):
        print(printable(line), file=sys.stderr if is_json else sys.stdout, flush=True)
    for warning in closing.surprises(given, opened):
        warn(warning)


def print_change(protected: Protected, outcome: Outcome, is_preview: bool) -> None:
    typed, difference = _subject(outcome.name), _difference(outcome)
    if not outcome.is_changed:
        _print_lines(f"{typed}: unchanged")
    elif is_preview:
        _print_lines(f"{typed} would {'change:' if difference else 'be set up, with no rule changed'}", *difference)
    elif outcome.name == CONTAINERS:
        _print_lines("The rules in containers' labels are enforced.", *protected.report())
    elif protected.policy and protected.policy.summary:
        title = f"{typed} is filtered; the new rules are in {protected.written_to}. In force:"
        rules = (f"  {rule}" for rule in protected.policy.summary)
        _print_lines(title, *rules, *protected.report(), "Changed:" if difference else "No rule changed.", *difference)
    else:
        _print_lines(f"{typed} is filtered.", *protected.report(), *(["Changed:"] if difference else []), *difference)


def print_trial(names: list[str], time: str) -> None:
    if names:
        print(f"This is a trial, and is undone in {time}. If a new connection works, keep the rules with:")
        print(f"  alfwrapper protect --confirm {as_typed(names[0]) if len(names) == 1 else '--all'}")


def print_confirmed(name: str, path: str) -> None:
    _print_lines(
        f"{_subject(name)} keeps its new rules; they are in {path}" if path else f"{_subject(name)}: unchanged"
    )


def print_undo(outcome: Outcome, is_preview: bool) -> None:
    typed = _subject(outcome.name)
    if is_preview and not outcome.is_changed:
        _print_lines(f"{typed}: unchanged")
    else:
        _print_lines(f"{typed} {'would be' if is_preview else 'is'} as it was before `protect`", *_difference(outcome))


def print_json(outcomes: list[Outcome], names_targets: bool) -> None:
    """Fields may be added, never changed."""

    def fields(some: list[Outcome], is_named: bool) -> dict[str, object]:
        def texts(each: Outcome, found: list[Item]) -> list[str]:
            return [f"{each.name}: {item}" if is_named else str(item) for item in found]

        return {
            "changed": any(each.is_changed for each in some),
            "added": [text for each in some for text in texts(each, each.added)],
            "removed": [text for each in some for text in texts(each, each.removed)],
        }

    targets = [{"target": each.name, **fields([each], False)} for each in outcomes]
    print(json.dumps({"version": 1, **fields(outcomes, names_targets), "targets": targets}, indent=2))


def has_person() -> bool:
    """Whether this runs in the foreground of a terminal."""
    with suppress(OSError):
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp()
    return False


def wants_to_keep(name: str, lost: list[Item]) -> bool:
    more = [f"  and {len(lost) - _FEW} more"] if len(lost) > _FEW else []
    _print_lines(f"{as_typed(name)} has rules that yours would replace:", *(f"  {item}" for item in lost[:_FEW]), *more)
    print("Type add to keep them, or replace to cut those clients off: ", end="", flush=True)
    answer = sys.stdin.readline().strip().lower()
    if answer not in ("a", "add", "r", "replace"):
        raise Error("nothing was changed; to keep the earlier rules, run this again with --add")
    return answer.startswith("a")
