"""Find what is wrong with a corpus."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accent_torch.data.fingerprints import Fingerprint, same_content
from accent_torch.data.given_phones import given_phones, take_turns
from accent_torch.data.manifest import Row
from accent_torch.data.splits import training_problems
from accent_torch.errors import Failure, ItemError
from accent_torch.phonetics import phones

_FEW_SPEAKERS = 5
_SHOWN = 20


class CheckReport(NamedTuple):
    overview: list[str]
    problems: dict[str, list[str]]

    def __str__(self) -> str:
        lines = list(self.overview)
        for kind, problems in self.problems.items():
            lines += ["", f"{kind} ({len(problems)}):", *(f"  {problem}" for problem in problems[:_SHOWN])]
            lines += [f"  and {len(problems) - _SHOWN} more"] * (len(problems) > _SHOWN)
        return "\n".join(lines if self.problems else [*lines, "No problems found."])


def check_corpus(rows: Sequence[Row], fingerprints: Mapping[int, Fingerprint | Failure]) -> CheckReport:
    """`fingerprints` holds what came of decoding each row."""
    speakers = Counter(label for label, _ in {(row.label, row.speaker) for row in rows if row.label and row.speaker})
    recordings = Counter(row.label for row in rows)
    more = len({row.manifest for row in rows}) - 1
    overview = [f"{rows[0].manifest}{f' and {more} more' * bool(more)}: {len(rows)} rows"]
    overview += [f"  {label}: {speakers[label]} speakers, {recordings[label]} rows" for label in sorted(speakers)]
    problems = {
        "Labels, speakers and splits": list(training_problems(rows)),
        "Classes with too few speakers": [
            f'"{label}" has {count}; five-fold evaluation needs {_FEW_SPEAKERS} to have the class in every fold.'
            for label, count in sorted(speakers.items())
            if 1 < count < _FEW_SPEAKERS
        ],
        "Files": list(_file_problems(rows, fingerprints)),
        "Duplicate recordings": list(_duplicates(rows, fingerprints)),
        "Alignments": list(_alignment_problems(rows)),
    }
    return CheckReport(overview, {kind: found for kind, found in problems.items() if found})


def _size(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_size if path.is_file() else None
    return None


def _file_problems(rows: Sequence[Row], fingerprints: Mapping[int, Fingerprint | Failure]) -> Iterator[str]:
    for index, row in enumerate(rows):
        if row.source and isinstance(failure := fingerprints.get(index), Failure):
            yield f"{row.place}: {row.path or row.id}: {failure}."
        for name in filter(None, ("" if row.source else row.path, row.alignment, row.landmarks)):
            size = _size(path := row.locate(name))
            if not size and not (size is None and name == row.landmarks and os.path.isdir(path)):  # noqa: PTH112
                yield f"{row.place}: {path} is {'missing' if size is None else 'empty'}."
            elif name == row.path and isinstance(failure := fingerprints.get(index), Failure):
                yield f"{row.place}: {row.path}: {failure}."


def _duplicates(rows: Sequence[Row], fingerprints: Mapping[int, Fingerprint | Failure]) -> Iterator[str]:
    found = {index: own for index, own in fingerprints.items() if not isinstance(own, Failure)}
    readable = [rows[index] for index in found]
    for later, earlier in same_content(list(found.values())):
        row, other = readable[later], readable[earlier]
        # One speaker's spans may overlap.
        if (
            (row.speaker, row.split) != (other.speaker, other.split)
            or (row.start, row.end) == (other.start, other.end)
            or (row.path, row.source) != (other.path, other.source)
        ):
            with suppress(ItemError):
                if take_turns(row, other):
                    continue
            yield (
                f"{row.place}: {row.path or row.id} is a duplicate of {other.path or other.id} "
                f"({other.place_beside(row)}), in whole or in part."
            )


def _alignment_problems(rows: Sequence[Row]) -> Iterator[str]:
    by_set: dict[str, list[Row]] = defaultdict(list)
    for row in (row for row in rows if row.alignment and _size(row.locate(row.alignment))):
        try:
            spoken = {interval.label for interval in given_phones(row)} - {phones.PAUSE, phones.UNKNOWN}
        except ItemError as error:
            yield f"{row.place}: {error.failure.detail}"
        else:
            for symbol in list(spoken)[:1]:
                by_set[phones.phone_set(symbol)].append(row)
    usual = max(by_set, key=lambda name: len(by_set[name]), default="")
    for name in by_set.keys() - {usual}:
        yield from (f"{row.place}: {row.alignment} is in {name}, but most are in {usual}." for row in by_set[name])
