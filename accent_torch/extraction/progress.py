"""Progress bars on standard error, for work that happens outside Lightning's own loops."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn


@contextmanager
def progress(description: str, total: int, hidden: bool = False) -> Iterator[Callable[[], None]]:
    """Give a function to call after each unit of work."""
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(description, *columns, console=Console(stderr=True), disable=hidden, refresh_per_second=4) as bar:
        started = time.monotonic()
        yield partial(bar.advance, bar.add_task(description, total=total))
        bar.live.transient = time.monotonic() - started < 1  # a step that the store settled leaves no line
