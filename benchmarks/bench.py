"""What a section runs in: a namespace, one CPU, and rounds that interleave its cases."""

from __future__ import annotations

import importlib
import os
import random
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, TypeVar

from .progress import Progress
from .results import Samples

# The tests' helpers carry no annotations.
lab: Any = importlib.import_module("tests.lab")
frames: Any = importlib.import_module("tests.frames")
PORT: int = lab.PORT

Key = TypeVar("Key")
Value = TypeVar("Value")
Case = Callable[[int], float]  # Takes the round's number, which picks the same input for every case.


class Invalid(Exception):
    """A contender does not do its job, so its time would mean nothing."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Invalid(otherwise)


def tool(*words: object, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    command = list(map(str, words))
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env={**os.environ, **(env or {})})
    require(not done.returncode, f"{' '.join(command)}: {done.stderr.strip()[:400]}")
    return done.stdout


class Bench(ExitStack):
    def __init__(self, product: Path, progress: Progress, quick: bool, lists: Path | None = None) -> None:
        super().__init__()
        self.progress, self.quick, self.lists = progress, quick, lists
        self.lab = self.enter_context(lab.Lab(product))
        self.cpus = sorted(os.sched_getaffinity(0))
        self.callback(os.sched_setaffinity, 0, self.cpus)
        os.sched_setaffinity(0, self.cpus[-1:])

    def pick(self, full: Value, quick: Value) -> Value:
        return quick if self.quick else full

    def interleave(self, step: str, cases: Mapping[Key, Case], rounds: int, warm: bool = True) -> dict[Key, Samples]:
        """Every case once a round, in a new order each time. A first round, for warming up, is left out."""
        samples = {key: Samples() for key in cases}
        order, shuffler = list(cases), random.Random(0)
        for number in range(not warm, rounds + 1):
            shuffler.shuffle(order)
            for key in order:
                self.progress.show(step, number / rounds)
                value = cases[key](number)
                if number:
                    samples[key].values.append(value)
        return samples
