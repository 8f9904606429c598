"""The two ways that input can be wrong: for the whole job, or for one item of it."""

from dataclasses import dataclass


class InputError(Exception):
    """The job cannot be done. The message names the place, the cause and the way out."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an item has no result. Summaries count by `reason`; `detail` is about this item alone."""

    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class ItemError(Exception):
    """One item cannot be processed; the job goes on without it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.failure = Failure(reason, detail)
        super().__init__(str(self.failure))
