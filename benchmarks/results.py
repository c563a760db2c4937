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


class Samples:
    """One value a round. Arithmetic pairs the rounds, so a slow spell of the machine cancels out."""

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.values = list(values)

    def __sub__(self, other: Samples) -> Samples:
        return Samples(map(operator.sub, self.values, other.values))

    def __truediv__(self, other: Samples) -> Samples:
        """A cost lost in the noise can be zero or less. Nothing is a small multiple of that."""
        return Samples(a / b if b > 0 else math.inf for a, b in zip(self.values, other.values))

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

    def __str__(self) -> str:
        low, high = self.quartiles
        return number(self.median) + (f" ({number(low)} to {number(high)})" if low != high else "")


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
    def met(self) -> bool:
        return bool(_RELATIONS[self.relation](self.measured.median, self.bound))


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
