"""One line a section, redrawn in place on a terminal."""

from __future__ import annotations

import shutil
import sys
import time

_BAR = 20


class Progress:
    def __init__(self, sections: int) -> None:
        self._sections, self._number, self._name = sections, 0, ""
        self._started = self._drawn = 0.0
        self._live = sys.stderr.isatty()

    def begin(self, name: str) -> None:
        self._number, self._name = self._number + 1, name
        self._started = self._drawn = time.monotonic()

    def show(self, step: str, share: float = 0) -> None:
        """A log gets a line now and then."""
        if time.monotonic() - self._drawn > (0.1 if self._live else 10):
            self._draw(f"[{'#' * round(share * _BAR):{_BAR}}] {step}", last=False)

    def end(self, outcome: str) -> None:
        self._draw(outcome, last=True)

    def _draw(self, text: str, last: bool) -> None:
        self._drawn = time.monotonic()
        line = f"{self._number}/{self._sections} {self._name:11} {self._drawn - self._started:3.0f} s  {text}"
        if self._live:
            line = "\r\x1b[K" + (line if last else line[: shutil.get_terminal_size().columns - 1])
        print(line, end="\n" if last or not self._live else "", file=sys.stderr, flush=True)
