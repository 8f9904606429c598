"""The key of a listening test, and the answers as they come back from listeners and their spreadsheets."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accent_torch.errors import InputError
from accent_torch.formats.files import write_csv
from accent_torch.formats.tables import parse_seconds, read_table

STRENGTHS = ("none", "slight", "moderate", "strong", "very strong")
_KEY_COLUMNS = ("segment", "recording", "speaker", "label", "start", "end")
_ANSWER_COLUMNS = ("listener", "language", "segment", "position", "accent", "strength")
_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


class Segment(NamedTuple):
    id: str
    recording: str  # the id of its row in the manifest
    speaker: str
    label: str
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Answer(NamedTuple):
    listener: str
    language: str
    segment: Segment
    position: int  # in this listener's own order, from 1
    accent: str
    strength: int
    test_length: int = 0  # in segments

    @property
    def simulated(self) -> bool:
        return "simulated" in self.listener.casefold()

    @property
    def right(self) -> bool:
        return self.accent == self.segment.label


def write_key(path: Path, segments: Iterable[Segment]) -> None:
    write_csv(path, _KEY_COLUMNS, segments)


def _filled(cells: dict[str, str], columns: Iterable[str]) -> None:
    if missing := [column for column in columns if column not in cells]:
        raise ValueError(f'the "{missing[0]}" cell is empty, or its column is missing. Fill it in, or remove the row.')


def _number(cells: dict[str, str], column: str) -> float:
    try:
        return parse_seconds(cells[column])
    except ValueError:
        raise ValueError(f'"{column}" is "{cells[column]}", which is not a number.') from None


def read_key(path: Path) -> dict[str, Segment]:
    segments = {}
    for line, cells in read_table(path, "recording", _KEY_COLUMNS):
        try:
            _filled(cells, _KEY_COLUMNS)
            name, recording, speaker, label = (cells[column] for column in _KEY_COLUMNS[:4])
            segments[name] = Segment(name, recording, speaker, label, _number(cells, "start"), _number(cells, "end"))
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not segments:
        raise InputError(f"{path}: no rows below the header.")
    return segments


def _loosely(text: str) -> str | float:
    """Spreadsheets turn 01 into 1, and true into TRUE."""
    with suppress(ValueError):
        return parse_seconds(text)
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()


def _listener(name: str) -> str | float:
    """What makes two names the same. test.js has the same rule. Spreadsheets turn 01 into 1."""
    name = unicodedata.normalize("NFC", " ".join(name.split())).lower().upper()
    return float(name.replace(",", ".")) if re.fullmatch(r"[0-9]+([.,][0-9]+)?", name) else name


def _answer(cells: dict[str, str], key: dict[str, Segment], labels: Sequence[str]) -> Answer:
    _filled(cells, (column for column in _ANSWER_COLUMNS if column != "language"))
    if (segment := key.get(cells["segment"].casefold())) is None:
        raise ValueError(f'the key has no segment "{cells["segment"]}". Are these the answers to another test?')
    given = cells["accent"]
    accents = [given] if given in labels else [label for label in labels if _loosely(label) == _loosely(given)]
    if len(accents) != 1:
        raise ValueError(f'the accent "{given}" is not one of the test\'s ({", ".join(labels)}).')
    if (strength := _number(cells, "strength")) not in range(1, len(STRENGTHS) + 1):
        raise ValueError(f'the strength "{cells["strength"]}" is not a whole number from 1 to {len(STRENGTHS)}.')
    language = " ".join(cells.get("language", "not given").casefold().split())
    return Answer(
        cells["listener"], language, segment, round(_number(cells, "position")), accents[0], round(strength), len(key)
    )


def read_answers(source: Path, key_path: Path) -> list[Answer]:
    """From a file, or from all in and below a folder. A listener may have saved twice, or stopped early."""
    key = read_key(key_path)
    labels, files = sorted({segment.label for segment in key.values()}), [source]
    if source.is_dir():
        files = sorted(file for file in source.rglob("*") if file.suffix.lower() in _SUFFIXES + _WORKBOOKS)
        files = [file for file in files if not file.name.startswith((".", "~$")) and not file.samefile(key_path)]
    answers: dict[tuple[object, str], tuple[Answer, str]] = {}
    names: dict[object, str] = {}
    for file in files:
        if file.suffix.lower() in _WORKBOOKS:
            raise InputError(f'{file}: a workbook. Save it as "CSV UTF-8", and move the workbook elsewhere.')
        for line, cells in read_table(file, "segment", _ANSWER_COLUMNS):
            try:
                answer = _answer(cells, key, labels)
            except ValueError as error:
                raise InputError(f"{file}, line {line}: {error}") from None
            listener = _listener(answer.listener)
            answer = answer._replace(listener=names.setdefault(listener, answer.listener))
            first, place = answers.setdefault((listener, answer.segment.id), (answer, f"{file}, line {line}"))
            if first != answer:
                raise InputError(
                    f'{file}, line {line}: "{answer.listener}" answered this segment differently in {place}. If these '
                    "are two people, give one another name; otherwise remove one of the answers."
                )
    if not answers:
        raise InputError(f"{source}: no answers. Give the CSV files that the listeners saved, or their folder.")
    return [answer for answer, _ in answers.values()]
