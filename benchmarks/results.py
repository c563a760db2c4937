"""What a section hands back: samples, and the tables, plots and targets made of them."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "under": operator.lt}


def number(value: float) -> str:
    if not value:
        return "0"
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 2 else 3}f}"


def _outliers(rounds: int) -> int | None:
    """How many values at each end lie outside the median's 95% confidence interval. None for under six rounds.

    Each value is below the true median with a chance of one half, so the count below it is binomial.
    """
    skipped, combinations, total = None, 1, 0
    for count in range(rounds // 2):
        total += combinations
        if total * 40 > 2**rounds:
            break
        skipped, combinations = count, combinations * (rounds - count) // (count + 1)
    return skipped


class Samples:
    """One value per round. Arithmetic pairs the rounds, so a slow spell of the machine cancels out."""

    def __init__(self, values: Iterable[float] = (), neutral: int | None = None) -> None:
        """`neutral` is the value that means no difference: 0 for an added cost, and 1 for a ratio."""
        self.values, self._neutral = list(values), neutral

    def __sub__(self, other: Samples) -> Samples:
        return Samples(map(operator.sub, self.values, other.values), neutral=0)

    def __truediv__(self, other: Samples) -> Samples:
        """A cost that is lost in the noise can be zero or less. The ratio to such a cost counts as infinite."""
        return Samples((a / b if b > 0 else math.inf for a, b in zip(self.values, other.values)), neutral=1)

    def __mul__(self, factor: float) -> Samples:
        return Samples(value * factor for value in self.values)

    def __rtruediv__(self, amount: float) -> Samples:
        return Samples([amount] * len(self.values)) / self

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        ordered, skipped = sorted(self.values), len(self.values) // 4
        return ordered[skipped], ordered[-1 - skipped]

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the median, if there are enough rounds for one."""
        ordered, skipped = sorted(self.values), _outliers(len(self.values))
        return None if skipped is None else (ordered[skipped], ordered[-1 - skipped])

    def __str__(self) -> str:
        low, high = self.interval or self.quartiles
        if low == high:
            return number(self.median)
        if not self.interval:
            return f"{number(self.median)} ({number(low)} to {number(high)})"
        is_noise = self._neutral is not None and low <= self._neutral <= high
        return f"{f'≈ {self._neutral}' if is_noise else number(self.median)} [{number(low)}, {number(high)}]"


class Table(NamedTuple):
    caption: str
    head: Sequence[str]
    rows: Sequence[Sequence[object]]


class Panel(NamedTuple):
    title: str
    curves: dict[str, dict[int, Samples]]


class Plot(NamedTuple):
    name: str
    across: str
    up: str
    panels: list[Panel]
    logarithmic: bool = False


class Target(NamedTuple):
    measure: str
    measured: Samples
    relation: str
    bound: float

    @property
    def result(self) -> str:
        """Both ends of the confidence interval must agree, or with few rounds both quartiles."""
        ends = self.measured.interval or self.measured.quartiles
        met = [_RELATIONS[self.relation](end, self.bound) for end in ends]
        return "met" if all(met) else "too close to tell" if any(met) else "missed"


class Section(NamedTuple):
    title: str
    tables: list[Table]
    targets: list[Target]
    plots: Sequence[Plot] = ()


def lowest(candidates: Iterable[Samples]) -> Samples:
    return min(candidates, key=lambda samples: samples.median)


def grid(caption: str, corner: str, curves: dict[str, dict[int, Samples]]) -> Table:
    """A row for each curve, and a column for each size."""
    sizes = sorted({size for curve in curves.values() for size in curve})
    rows = [[name, *(curve.get(size, "") for size in sizes)] for name, curve in curves.items()]
    return Table(caption, [corner, *(f"{size:,}" for size in sizes)], rows)
