"""Predictions, and the table and summary that they are written as."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from accent_torch.data.manifest import Row
from accent_torch.errors import Failure
from accent_torch.formats.files import write_csv


class Prediction(NamedTuple):
    row: Row
    probabilities: dict[str, float]  # empty if the row failed
    failure: Failure | None = None
    note: str = ""  # what was lost or left out on the way to its probabilities
    recordings: int = 0  # those that it joins, if it is a speaker's

    @property
    def id(self) -> str:
        return self.row.id

    @property
    def path(self) -> str:
        return self.row.path

    @property
    def status(self) -> str:
        return str(self.failure or "ok")

    @property
    def predicted(self) -> str | None:
        return max(self.probabilities, key=self.probabilities.__getitem__, default=None)

    def __repr__(self) -> str:
        shown = ("id", "status", "predicted", "probabilities")
        return f"Prediction({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def write_predictions(path: Path, predictions: Sequence[Prediction], classes: Sequence[str]) -> None:
    header = ["id", "path", "status", "predicted", *(f"p_{label}" for label in classes)]
    header += ["note"] * any(p.note for p in predictions)
    if joined := any(p.recordings for p in predictions):
        header[1:2] = "speaker", "recordings"

    def cells(p: Prediction) -> list[object]:
        source = [p.row.speaker, p.recordings] if joined else [p.path]
        return [p.id, *source, p.status, p.predicted, *map(p.probabilities.get, classes), p.note][: len(header)]

    rows = map(cells, predictions)
    write_csv(path, header, rows)


def summarise(verb: str, outcomes: Iterable[tuple[Row, object]], noun: str = "recordings") -> str:
    """Count the rows, and the failures by reason, with the first of each as an example."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    total = 0
    for row, outcome in outcomes:
        total += 1
        if isinstance(outcome, Failure):
            counts[outcome.reason] += 1
            examples.setdefault(outcome.reason, ": ".join(filter(None, [row.place, outcome.detail])))
    lines = [f"{verb} {total - counts.total()} of {total} {noun}; {counts.total()} failed."]
    lines += [
        f"  {count} x {reason} ({'first: ' * (count > 1)}{examples[reason]})" for reason, count in counts.most_common()
    ]
    return "\n".join(lines)


def summarise_notes(notes: Iterable[tuple[Row, str]]) -> list[str]:
    noted = [f"{row.place}: {note}" for row, note in notes if note]
    return [f"{len(noted)} of them only in part ({'first: ' * (len(noted) > 1)}{noted[0]})"] if noted else []
