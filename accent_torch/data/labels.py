"""From a corpus's own labels to classes, and the rows that are left out on the way."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from accent_torch.data.manifest import Row
from accent_torch.data.records import as_text
from accent_torch.errors import Failure, InputError
from accent_torch.formats.files import read_text
from accent_torch.formats.tables import read_table

_SHOWN = 5


def listed_accents(cell: str) -> str:
    """Sorted, with bars between them. Bars or commas part them, but commas also occur in brackets within one."""
    return "|".join(sorted({accent.strip() for accent in re.findall(r"(?:\([^()]*\)|[^|,])+", cell)} - {""}))


def _mapping(path: str | Path) -> Mapping[Any, Any]:
    """Everything but null is text, so Norway's "no" stays as it is."""
    text, found = read_text(Path(path)), None
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        found = json.loads(text) if Path(path).suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    if not isinstance(found, dict):
        raise InputError(f'{path}: not one mapping from labels to classes, such as {{"Scottish English": "uk"}}.')
    return {raw: None if label in ("null", "~") else label for raw, label in found.items()}


class LabelMap:
    """Classes by speaker, or by the label that the corpus gives, in any case and with its parts in any order."""

    def __init__(self, given: Mapping[Any, Any] | str | Path) -> None:
        self._classes: dict[tuple[str, str], str] = {}
        self._keys: dict[tuple[str, str], tuple[str, str]] = {}
        if isinstance(given, Mapping) or Path(given).suffix.lower() in (".json", ".yaml", ".yml"):
            place, pairs = ("--data.labels", given) if isinstance(given, Mapping) else (str(given), _mapping(given))
            for raw, label in pairs.items():
                if (name := as_text(label)) is None:
                    raise InputError(
                        f'{place}: "{raw}" needs one class. Put the corpus\'s label first, then its class.'
                    )
                self._add(place, "accent", as_text(raw) or "", name)
            return
        for line, cells in read_table(Path(given), "label", ("speaker", "accent", "label")):
            column = "speaker" if "speaker" in cells else "accent"
            if {column, "label"} <= cells.keys():
                self._add(f"{given}, line {line}", column, cells[column], cells["label"])
        if not self._classes:
            raise InputError(f'{given}: no row has a "label" and either a "speaker" or an "accent".')

    def _add(self, place: str, column: str, cell: str, label: str) -> None:
        label = unicodedata.normalize("NFC", label)
        if self._classes.setdefault(self._key(column, cell), label) != label:
            raise InputError(f'{place}: {column} "{cell}" has another label further up.')

    def _key(self, column: str, cell: str) -> tuple[str, str]:
        if (column, cell) not in self._keys:
            folded = unicodedata.normalize("NFC", cell).casefold()
            self._keys[column, cell] = column, listed_accents(folded) if column == "accent" else folded
        return self._keys[column, cell]

    def __call__(self, row: Row) -> str:
        """Its class, or nothing."""
        by_speaker = self._classes.get(self._key("speaker", row.speaker))
        return by_speaker or self._classes.get(self._key("accent", row.label), "")


def choose_classes(rows: Sequence[Row], labels: LabelMap | None, min_speakers: int) -> tuple[list[Row], list[Failure]]:
    """The rows that are kept, with their classes, and the reason for each of the others."""
    kept, left_out = [], []
    for row in rows:
        if label := labels(row) if labels else row.label:
            kept.append(row._replace(label=label))
        else:
            left_out.append(Failure("a label that --data.labels does not map" if row.label else "no label", row.label))
    speakers = Counter(label for label, _ in {(row.label, row.speaker) for row in kept if row.speaker})
    if kept and min_speakers and not speakers:
        raise InputError(f"{rows[0].manifest}: no row has a speaker. Name the column with --data.columns.speaker.")
    few = f"a class with fewer than {min_speakers} speakers"
    left_out += [Failure(few, row.label) for row in kept if speakers[row.label] < min_speakers]
    return [row for row in kept if speakers[row.label] >= min_speakers], left_out


def summarise_left_out(left_out: Iterable[Failure], total: int) -> str:
    """Counts by reason, with the commonest labels."""
    labels: dict[str, Counter[str]] = {}
    for failure in left_out:
        labels.setdefault(failure.reason, Counter())[failure.detail] += 1
    lines = [f"Left out {sum(own.total() for own in labels.values()):,} of {total:,} rows:"]
    for reason, own in labels.items():
        shown = [f'"{label[:80]}" ({count:,})' for label, count in own.most_common(_SHOWN) if label]
        shown += [f"and {len(own) - _SHOWN:,} more"] * (len(own) > _SHOWN)
        lines.append(f"  {own.total():,} x {reason}" + f": {', '.join(shown)}" * bool(shown))
    return "\n".join(lines)
