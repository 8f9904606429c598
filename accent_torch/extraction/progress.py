"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

# The wait for a line is a tenth of the time so far, within these bounds, so that a day's log stays readable.
LINE_SECONDS = (5.0, 60.0)
_RATE_LINES = 10  # the rate is a recent one, since a resumed job gets through its stored rows at once


class Tally:
    """Call it after each unit of work."""

    def __init__(self, description: str, total: int) -> None:
        self.description, self.total, self.done = description, total, 0
        self.failed: int | None = None  # for work that counts its failures
        self.on_advance = lambda: None
        self._started = time.monotonic()
        self._marks = deque([(0.0, 0)], _RATE_LINES)  # the seconds and the count at the latest lines that moved it

    def __call__(self) -> None:
        self.done += 1
        self.on_advance()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def line(self) -> str:
        now, done = self.seconds, self.done
        if self.total == 1 and self.failed is None:
            return f"{self.description}: {'done in' if done else 'running for'} {_clock(now)}"
        since, before = (0.0, 0) if done == self.total else self._marks[0]
        if done > self._marks[-1][1]:
            self._marks.append((now, done))
        rate = (done - before) / (now - since)
        parts = [f"{self.description}: {done} of {self.total} in {_clock(now)}"]
        parts.append(f"{rate:.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
        parts += [] if self.failed is None else [f"{self.failed} failed"]
        if done < self.total:
            parts.append(f"{_clock((self.total - done) / rate)} left" if rate else "time left unknown")
        return ", ".join(parts)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def shows_bars() -> bool:
    return (console := Console(stderr=True)).is_interactive or console.is_jupyter


def progress(description: str, total: int, hidden: bool = False) -> AbstractContextManager[Tally]:
    tally = Tally(description, total)
    return nullcontext(tally) if hidden else _bar(tally) if shows_bars() else _lines(tally)


@contextmanager
def _bar(tally: Tally) -> Iterator[Tally]:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(tally.description, *columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        tally.on_advance = partial(bar.advance, bar.add_task(tally.description, total=tally.total))
        yield tally
        bar.live.transient = tally.seconds < 1  # a step that the store settled leaves no line


@contextmanager
def _lines(tally: Tally) -> Iterator[Tally]:
    """From a thread, so that they also come while one long step runs."""
    ended, (shortest, longest) = threading.Event(), LINE_SECONDS

    def say() -> None:
        with suppress(OSError):  # a log that is full or closed must not end the job
            print(tally.line(), file=sys.stderr, flush=True)

    def keep_saying() -> None:
        while not ended.wait(min(max(tally.seconds / 10, shortest), longest)):
            say()

    (thread := threading.Thread(target=keep_saying, daemon=True)).start()
    try:
        yield tally
    finally:
        ended.set()
        thread.join()
    if tally.seconds >= shortest / 5:
        say()
