"""Several decoders working ahead of the consumer, in a repeatable order and within a bound on memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accent_torch.data.decoder import Decoder, Reader

_MIN_BYTES = 1 << 16  # what an event without data counts for, so that those are bounded too


class _Lane(threading.Thread):
    """Runs one stream of events ahead of its consumer until `budget` bytes are waiting."""

    def __init__(self, decoder: Decoder, events: Iterator[tuple[int, Any]], budget: int) -> None:
        super().__init__(daemon=True)
        self.decoder, self.events, self.budget = decoder, events, budget
        self.waiting: deque[tuple[tuple[int, Any] | BaseException | None, int]] = deque()
        self.held, self.stopped, self.changed = 0, False, threading.Condition()

    def run(self) -> None:
        try:
            for event in self.events:
                if not self._put(event, max(getattr(event[1], "nbytes", 0), _MIN_BYTES)):
                    return
            self._put(None, 0)
        except BaseException as error:
            self._put(error, 0)
        finally:
            self.decoder.close()

    def _put(self, event: tuple[int, Any] | BaseException | None, size: int) -> bool:
        with self.changed:
            self.waiting.append((event, size))
            self.held += size
            self.changed.notify()
            self.changed.wait_for(lambda: self.held < self.budget or self.stopped)
            return not self.stopped

    def take(self) -> tuple[int, Any] | None:
        with self.changed:
            self.changed.wait_for(lambda: self.waiting)
            event, size = self.waiting.popleft()
            self.held -= size
            self.changed.notify()
        if isinstance(event, BaseException):
            raise event
        return event

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify()
        self.decoder.interrupt()


@contextmanager
def interleaved(
    items: Sequence[int],
    events_of: Callable[[int, Decoder], Iterator[Any]],
    reader: Reader,
    workers: int,
    budget: int,
    timeout_seconds: float,
    others: Sequence[Decoder] = (),
) -> Iterator[Iterator[tuple[int, Any]]]:
    """Give (item, event) pairs. Lanes take turns, so the order never depends on which decoder was quicker.

    The `others` get lanes beside those of the `workers`.
    """

    def events(share: Sequence[int], decoder: Decoder) -> Iterator[tuple[int, Any]]:
        return ((item, event) for item in share for event in events_of(item, decoder))

    def in_turn() -> Iterator[tuple[int, Any]]:
        active = deque(lanes)
        while active:
            lane = active.popleft()
            if (event := lane.take()) is not None:
                active.append(lane)
                yield event

    decoders = [*others, *(Decoder(reader, timeout_seconds) for _ in range(workers))][: len(items)]
    lanes = [
        _Lane(decoder, events(items[first :: len(decoders)], decoder), max(1, budget // len(decoders)))
        for first, decoder in enumerate(decoders)
    ]
    try:
        for lane in lanes:
            lane.start()
        yield in_turn()
    finally:
        for lane in lanes:
            lane.stop()
