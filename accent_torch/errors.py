"""The ways that input can be wrong: for the whole job, for one item of it, or for part of an item."""

import signal
from dataclasses import dataclass


class InputError(Exception):
    """The job cannot be done. The message names the place, the cause and the way out."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an item has no result. Summaries count by `reason`; `detail` is about this item alone."""

    reason: str
    detail: str = ""

    @property
    def lasting(self) -> bool:
        """Whether it is the file's fault, and so would happen again."""
        return self.reason not in (
            "decoder crashed",
            "decoder hung",
            "out of memory",
            "GPU decoder failed",
            "read error",
        )

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class ItemError(Exception):
    """One item cannot be processed; the job goes on without it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.failure = Failure(reason, detail)
        super().__init__(str(self.failure))


class PartlyRead(UserWarning):
    """An item has a result, but some of it was lost."""


class Stopped(BaseException):
    """A signal has asked the job to end. Raising it lets the job put away its work first."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        self.resume_options: list[str] = []
