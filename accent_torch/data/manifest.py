"""The manifest: one small immutable record per recording."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from accent_torch.data.locations import corpus_records
from accent_torch.data.records import AUDIO_SUFFIXES, SPLITS, VIDEO_SUFFIXES, Columns, Record
from accent_torch.data.sources import InShard, Media, Source
from accent_torch.errors import Failure, InputError
from accent_torch.formats.tables import parse_seconds

MAX_ROWS = 10_000_000
MIX = -1
_CHANNELS = {"a": 0, "b": 1, "left": 0, "right": 1, "l": 0, "r": 1, "mix": MIX}
_TOTALS = re.compile(r"(grand |sub)?totals?|totale|sum|summe|gesamt|ergebnis|count|mean|average", re.IGNORECASE)


class Row(NamedTuple):
    """Paths are kept as the user wrote them; `locate` finds the file. Missing text is empty."""

    id: str
    path: str
    speaker: str = ""
    label: str = ""
    gender: str = ""
    split: str = ""
    start: float = 0.0
    end: float | None = None
    transcript: str = ""
    alignment: str = ""
    tier: str = ""
    landmarks: str = ""
    mouth_only: bool = False
    manifest: str = ""
    line: int = 0
    track: int | None = None  # among the file's tracks of the kind that is read, from 0
    channel: int | None = None  # from 0, or MIX
    # What the steps before the front end found:
    aligned: str = ""  # its automatic alignment, as "SET/KEY" in the store
    failure: Failure | None = None
    recognised: bool = False  # its transcript is a recogniser's
    phones: Sequence[tuple[float, float, int]] = ()  # the times and codes of that alignment, while it is decoded
    source: Source | None = None  # its media, if that is not a file; `path` is then only a name, and may be empty
    unit: str = "line"  # what `line` counts

    @property
    def media(self) -> Media:
        return self.source or self.locate(self.path)

    @property
    def has_phones(self) -> bool:
        return bool(self.alignment or self.aligned)

    @property
    def place(self) -> str:
        return f"{self.manifest}, {self.unit} {self.line}" if self.manifest else self.path

    def place_beside(self, other: "Row") -> str:
        """For a message that has named the other's place."""
        return f"{self.unit} {self.line}" if self.manifest and self.manifest == other.manifest else self.place

    def locate(self, written: str) -> Path:
        path = _joined(self.manifest, os.path.expanduser(written))  # noqa: PTH111 (Path raises on "~name")
        if "\\" in written and not os.path.lexists(path):
            return self.locate(written.replace("\\", "/"))
        return path.absolute()


@lru_cache(maxsize=64)  # a row's files are located many times in a row, and a `Path` is slow to make and to print
def _joined(manifest: str, name: str) -> Path:
    return Path(manifest).parent / name


def read_manifest(manifest: Path, columns: Mapping[str, str | None] | None = None) -> list[Row]:
    """The rows of anything that `--data.manifest` takes. `columns` maps manifest columns to the corpus's own."""
    names = Columns(columns)
    if not (rows := rows_of(corpus_records(manifest, names))):
        raise InputError(f"{manifest}: no rows below the header, or no recordings in it.")
    names.check(str(manifest))
    return rows


def rows_of(records: Iterable[Record | Row]) -> list[Row]:
    rows: list[Row] = []
    named: dict[str, Row] = {}
    names: dict[int, str] = {}
    for record in records:
        if len(rows) == MAX_ROWS:
            raise InputError(f"{rows[0].manifest}: more than the limit of {MAX_ROWS:,} rows. Split it.")
        if isinstance(record, Row):
            rows.append(record)
            continue
        try:
            rows.append(row := _row(record))
        except ValueError as error:
            raise InputError(f"{record.origin}, {record.unit} {record.number}: {error}") from None
        if record.name:
            names[len(rows) - 1] = record.name
        if row.id and (first := named.setdefault(row.id, row)) is not row:
            raise InputError(
                f'{row.place}: the id "{row.id}" is also on {first.place_beside(row)}. '
                'Give each row its own id, or drop the "id" column (--data.columns.id null).'
            )
    return _with_ids(rows, names)


def in_reading_order(rows: Sequence[Row], indices: Sequence[int]) -> Sequence[int]:
    """Rows in a shard go in its order, and the spans of a file in theirs, so that no part of either is read twice."""
    firsts: dict[str, int] = {}

    def position(index: int) -> tuple[str, int, float]:
        row = rows[index]
        if isinstance(row.source, InShard):
            return str(row.source.shard.path), row.source.position, row.start
        return "", index if row.source else firsts.setdefault(row.path, index), row.start

    return sorted(indices, key=position)


def _row(record: Record) -> Row:
    manifest, line, cells, source, unit, _ = record
    get, path = cells.get, cells.get("path", "")
    if not (path or source):
        raise ValueError('the "path" cell is empty.')
    if not source and _TOTALS.fullmatch(path.rstrip(": ")) and not (Path(manifest).parent / path).is_file():
        raise ValueError(f'"{path}" is a spreadsheet\'s summary, not a recording. Remove the row.')
    start, end = _time(cells, "start") or 0.0, _time(cells, "end")
    if end is not None and end <= start:
        raise ValueError(f'"end" ({end:g} s) is not after "start" ({start:g} s).')
    split = get("split", "").casefold()
    if split and split not in SPLITS:
        raise ValueError(f'the split "{cells["split"]}" is not train, validation or test.')
    return Row(
        get("id", ""),
        path,
        _name(get("speaker", "")),
        _name(get("label", "")),
        _name(get("gender", "").casefold()),
        SPLITS.get(split, ""),
        start,
        end,
        get("transcript", ""),
        get("alignment", ""),
        get("tier", ""),
        get("landmarks", ""),
        False,
        manifest,
        line,
        _count(cells["track"], "track", "0, 1 and so on") if "track" in cells else None,
        parse_channel(get("channel", "")),
        source=source,
        unit=unit,
    )


def _count(cell: str, column: str, examples: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,3})([.,]0*)?", cell)):
        raise ValueError(
            f'the {column} "{cell}" is not one of {examples}. If the column means something else, rename it.'
        )
    return int(found[1])


def parse_channel(cell: str) -> int | None:
    if not cell or cell.casefold() in _CHANNELS:
        return _CHANNELS.get(cell.casefold())
    return _count(cell, "channel", "0, 1 and so on, A, B, left, right or mix")


def _name(cell: str) -> str:
    return sys.intern(unicodedata.normalize("NFC", cell))


def _time(cells: dict[str, str], column: str) -> float | None:
    """Programs write a missing value as NA or the like. Beside a known end, that is an unknown start, and not 0."""
    missing = ("na", "nan", "null", "none")
    if column not in cells or all(cells.get(name, "na").casefold() in missing for name in (column, "end")):
        return None
    try:
        return parse_seconds(cells[column])
    except ValueError:
        raise ValueError(f'"{column}" is "{cells[column]}", which is not a time in seconds such as 1.5.') from None


def _with_ids(rows: list[Row], names: Mapping[int, str] | None = None) -> list[Row]:
    """Name each row without an id by its path and span, and number those that would share a name."""
    taken = {row.id: 1 for row in rows if row.id}
    for index, row in enumerate(rows):
        if row.id:
            continue
        stem = os.path.splitext(row.path.replace("\\", "/"))[0]  # noqa: PTH122 (Path is slow on a million rows)
        name = stem = stem or str(index)
        if names and index in names:
            name = stem = names[index]
        elif row.start or row.end is not None:
            name = stem = f"{stem}_{row.start:.10g}-{'end' if row.end is None else format(row.end, '.10g')}"
        if row.track is not None:
            name = stem = f"{stem}_track{row.track}"
        if row.channel not in (None, MIX):
            name = stem = f"{stem}_channel{row.channel}"
        while name in taken:
            taken[stem] += 1
            name = f"{stem}_{taken[stem]}"
        taken[name] = 1
        rows[index] = Row(name, *row[1:])
    return rows


def media_files(folder: Path) -> list[Path]:
    """The recordings in and below a folder, without hidden files. Links are followed, unless they lead back up."""

    def below(here: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := here.resolve()) not in above:
            for path in (path for path in here.iterdir() if not path.name.startswith(".")):
                if path.is_dir():
                    yield from below(path, above | {real})
                elif path.suffix.lower() in AUDIO_SUFFIXES | VIDEO_SUFFIXES:
                    yield path

    return sorted(below(folder, frozenset(folder.resolve().parents))) if folder.is_dir() else []


def original_name(path: Path) -> Path:
    """SA1.WAV, for its converted copy SA1.WAV.wav."""
    return path.with_suffix("") if Path(path.stem).suffix.lower() in AUDIO_SUFFIXES else path


def rows_from_files(files: Iterable[Path]) -> list[Row]:
    """One row per recording, with the alignment or landmark file of the same name beside it, if there is one."""

    def beside(path: Path, *suffixes: str) -> str:
        files = (name.with_suffix(suffix) for name in (path, original_name(path)) for suffix in suffixes)
        return next((str(file) for file in files if file.is_file()), "")

    return _with_ids(
        [
            Row(
                "",
                str(path),
                alignment=beside(path, ".TextGrid", ".textgrid", ".phn", ".PHN"),
                landmarks=beside(path, ".landmarks.csv"),
            )
            for path in files
        ]
    )


def rows_from_paths(paths: Iterable[str | Path]) -> list[Row]:
    """Rows for files, and for the recordings in folders."""
    files: list[Path] = []
    for path in map(Path, paths):
        found = media_files(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path}: no audio or video files in this folder.")
        files += found
    return rows_from_files(files)


def near_duplicates(rows: Sequence[Row], column: str) -> list[str]:
    """A message for each value of the column that differs from an earlier one only in case or spaces."""
    first: dict[str, Row] = {}
    for row in rows:
        first.setdefault(getattr(row, column), row)
    seen: dict[str, str] = {}
    return [
        f'{row.place}: the {column} "{value}" differs from "{other}" ({first[other].place_beside(row)}) only in '
        "case or spaces. Spell them alike, or give them clearly different names."
        for value, row in first.items()
        if (other := seen.setdefault(re.sub(r"\s", "", value).casefold(), value)) != value
    ]
