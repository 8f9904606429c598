"""Threads that work ahead of their consumer, in a repeatable order and within a bound on memory."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from typing import Any, Self

from accent_torch.media.decoder import Decoder

_MIN_BYTES = 1 << 16  # what an item without data counts for, so that those are bounded too


class Prefetch(threading.Thread):
    """Runs an iterator of (key, item) pairs until the waiting items' `nbytes` reach the budget."""

    def __init__(self, pairs: Iterator[tuple[Any, Any]], budget: int) -> None:
        super().__init__(daemon=True)
        self._pairs, self._budget = pairs, budget
        self._waiting: deque[tuple[Any, int]] = deque()
        self._held, self._stopped, self._changed = 0, False, threading.Condition()

    def run(self) -> None:
        try:
            if all(self._put(pair, max(getattr(pair[1], "nbytes", 0), _MIN_BYTES)) for pair in self._pairs):
                self._put(StopIteration(), 0)
        except BaseException as error:
            self._put(error, 0)
        finally:
            self._pairs = iter(())  # which closes a generator

    def _put(self, pair: object, size: int) -> bool:
        with self._changed:
            self._waiting.append((pair, size))
            self._held += size
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._held < self._budget or self._stopped)
            return not self._stopped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopped)
            pair, size = (StopIteration(), 0) if self._stopped else self._waiting.popleft()
            self._held -= size
            self._changed.notify_all()
        if isinstance(pair, BaseException):
            raise pair
        return pair

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()


def dealt(items: Sequence[int], hands: int, file_of: Callable[[int], object]) -> list[list[int]]:
    """In turn, except that successive items of one file stay together, up to a whole hand's worth.

    Every decoder that gets a span of a file has to parse all of its alignment.
    """
    shares: list[list[int]] = [[] for _ in range(hands)]
    most = math.ceil(len(items) / hands)
    for _, same in groupby(items, file_of):
        run = list(same)
        while run:
            room = most - len(share := min(shares, key=len))
            share += run[:room]
            del run[:room]
    return [share for share in shares if share]


@contextmanager
def interleaved(
    items: Sequence[int],
    events_of: Callable[[int, Decoder], Iterator[Any]],
    decoders: Sequence[Decoder],
    budget: int,
    file_of: Callable[[int], object] = lambda item: item,
) -> Iterator[Iterator[tuple[int, Any]]]:
    """Give (item, event) pairs. The decoders take turns, so the order never depends on which was quicker."""

    def events(share: Sequence[int], decoder: Decoder) -> Iterator[tuple[int, Any]]:
        with closing(decoder):
            yield from ((item, event) for item in share for event in events_of(item, decoder))

    def in_turn() -> Iterator[tuple[int, Any]]:
        while active:
            if pair := next(ahead := active.popleft(), None):
                active.append(ahead)
                yield pair

    shares, active = dealt(items, len(decoders), file_of), deque[Prefetch]()
    with ExitStack() as stack:
        for share, decoder in zip(shares, decoders, strict=False):
            stack.callback(decoder.interrupt)
            active.append(stack.enter_context(Prefetch(events(share, decoder), max(1, budget // len(shares)))))
        yield in_turn()
