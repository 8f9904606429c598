"""Hugging Face's tables with the media inside: Parquet files, and `datasets.Dataset`s."""

import json
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from accent_torch.data.manifest import MAX_ROWS
from accent_torch.data.records import Columns, Record
from accent_torch.data.sources import InShard, Shard, Source, Unavailable, Waveform
from accent_torch.errors import Failure, InputError, ItemError

MAX_GROUP_BYTES = 1 << 32
_BATCH = 1024
_EMPTY = Unavailable(Failure("no audio", "the cell is empty"))


class _Layout:
    """Which columns of a table are read, and what they mean."""

    def __init__(self, schema: pa.Schema, columns: Columns, origin: str, rate: int | None = None) -> None:
        self.columns, self.origin, self.rate = columns, origin, rate
        features: dict[str, Any] = {}
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            features = {name: own for name, own in described.items() if isinstance(own, dict)}
        self.classes = {name: own["names"] for name, own in features.items() if isinstance(own.get("names"), list)}
        names = {name.strip().casefold(): name for name in schema.names}
        columns.saw(names)
        marked = [n for n in names if features.get(names[n], {}).get("_type") in ("Audio", "Video")]
        marked = marked or [n for n in names if "bytes" in _parts(schema.field(names[n]).type)]
        usual = [*marked[: len(marked) == 1], "audio", "video", "array", "bytes", *marked, *columns.usual["path"]]
        media = next((n for n in (columns.usual["path"] if "path" in columns.given else usual) if n in names), None)
        if media is None or (len(marked) > 1 and media != "audio" and "path" not in columns.given):
            raise InputError(
                f"{origin}: which column holds the recordings? Give --data.columns.path NAME, with one of "
                f"{', '.join(schema.names[:40])}."
            )
        self.media, self.type = names[media], schema.field(names[media]).type
        wanted = columns.names | {name.partition(".")[0] for name in columns.names} | {"sampling_rate", "sample_rate"}
        self.others = [name for folded, name in names.items() if folded in wanted and name != self.media]
        self.parts = _parts(self.type)
        # The part of a cell that holds the media, which is all of it unless it is a struct.
        self.content = next((part for part in ("bytes", "array") if part in self.parts), "")
        self.is_path = not self.content and (
            bool(self.parts) or "string" in str(self.type) or pa.types.is_null(self.type)
        )
        self.is_waveform = self.content == "array" or (not self.parts and "list" in str(self.type))

    def records(
        self, table: pa.Table, first: int, filled: list[bool], source: Callable[[int, Any], Source]
    ) -> Iterator[Record]:
        """`filled` says which cells hold media. `source` takes a row's number and, for a waveform, its rate."""
        values = {name: table[name].to_pylist() for name in self.others}
        for name in self.classes.keys() & values.keys():
            named = dict(enumerate(self.classes[name]))  # -1 is a row without a label
            values[name] = [named.get(value) if isinstance(value, int) else value for value in values[name]]
        inner = {p: _part(table[self.media], p).to_pylist() for p in ("path", "sampling_rate") if p in self.parts}
        if self.is_path and not self.parts:
            inner["path"] = table[self.media].to_pylist()
        for at, has_content in enumerate(filled):
            fields = self.columns.folded({name: column[at] for name, column in values.items()})
            cells = self.columns.cells(fields, f"{self.origin}, row {first + at}")
            if "path" in inner and inner["path"][at]:
                cells["path"] = str(inner["path"][at])
            own: Source | None = None if "path" in cells else _EMPTY
            if has_content:
                rate = inner["sampling_rate"][at] if "sampling_rate" in inner else None
                rate = rate or fields.get("sampling_rate") or fields.get("sample_rate") or self.rate
                if self.is_waveform and not rate:
                    raise InputError(f'{self.origin}, row {first + at}: a waveform needs a "sampling_rate" beside it.')
                own = source(first + at, rate if self.is_waveform else None)
            yield Record(self.origin, first + at, cells, own, "row")

    def filled(self, table: pa.Table) -> list[bool]:
        if self.is_path:
            return [False] * len(table)
        return _part(table[self.media], self.content).is_valid().to_pylist()


def _parts(kind: pa.DataType) -> list[str]:
    return [part.name for part in kind] if pa.types.is_struct(kind) else []


def _part(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    return column.flatten()[column.type.get_field_index(name)] if name else column


def _content(cell: pa.Scalar, rate: Any) -> bytes:
    if isinstance(cell, pa.BinaryScalar):
        return cell.as_py()
    try:
        samples = cell.values.to_numpy(zero_copy_only=False)
        return Waveform.of(np.stack(samples) if samples.dtype == object else samples, rate).read()
    except (ValueError, AttributeError) as error:
        raise ItemError("not a media file", f"the cell holds {cell.type}: {error}") from None


@dataclass(frozen=True, slots=True, eq=False)
class _DatasetCell(Source):
    dataset: Any = field(repr=False)  # of that one column, in Arrow's format
    part: str
    number: int
    rate: Any

    def read(self) -> bytes:
        return _content(_part(self.dataset[self.number].column(0), self.part)[0], self.rate)

    def __str__(self) -> str:
        return f"row {self.number} of the dataset"


def dataset_records(dataset: Any, columns: Columns, rate: int | None, origin: str) -> tuple[Iterator[Record], bool]:
    """Also whether it holds waveforms. In Arrow's format, `datasets` decodes nothing and copies no media."""
    layout = _Layout(dataset.features.arrow_schema, columns, origin, rate)
    plain = dataset.with_format("arrow")
    cell = partial(_DatasetCell, plain.select_columns([layout.media]), layout.content)
    tables = enumerate(plain.select_columns([layout.media, *layout.others]).iter(_BATCH))
    found = (own for n, table in tables for own in layout.records(table, n * _BATCH, layout.filled(table), cell))
    return found, layout.is_waveform


def _parquet(shard: Shard, footer: Any = None) -> Any:
    import pyarrow.parquet

    # Given a name, pyarrow would take "s3:..." for an address. With a buffer, it holds a page and not a whole column.
    return pyarrow.parquet.ParquetFile(
        pa.OSFile(str(shard.path)), metadata=footer, buffer_size=1 << 20, pre_buffer=False
    )


@lru_cache(4)
def _footer(shard: Shard) -> Any:
    """It describes every row group, so it must not be parsed again for each."""
    return _parquet(shard).metadata


@dataclass(frozen=True, eq=False)
class _RowGroup:
    """The least that Parquet can read. Threads share one for as long as any of them is in it."""

    shard: Shard
    number: int
    first: int
    column: str
    part: str

    def cells(self) -> pa.ChunkedArray:
        if getattr(_thread, "group", None) is not self:
            _thread.group = _thread.cells = None
            try:
                with _lock:
                    held = _held.get(self)
                    _thread.cells = _held[self] = self._read() if held is None else held
            except (pa.ArrowException, OSError, ItemError) as error:  # kept, so that each row does not try again
                unreadable = Failure("read error", f"{self.shard.path}, row group {self.number}: {error}")
                _thread.cells = error.failure if isinstance(error, ItemError) else unreadable
            _thread.group = self
        if isinstance(_thread.cells, Failure):
            raise ItemError(_thread.cells.reason, _thread.cells.detail)
        return _thread.cells

    def _read(self) -> pa.ChunkedArray:
        file, name = _parquet(self.shard, _footer(self.shard)), ".".join(filter(None, [self.column, self.part]))
        chunks, size, declared = [], 0, file.metadata.row_group(self.number)
        for batch in file.iter_batches(16, [self.number], [name], use_threads=False):
            chunks.append(batch.column(0))
            if max(size := size + batch.nbytes, declared.total_byte_size) > MAX_GROUP_BYTES:
                raise ItemError("too large", f"the limit for a Parquet row group is {MAX_GROUP_BYTES >> 30} GiB")
        if sum(map(len, chunks)) != declared.num_rows:
            raise ItemError("damaged file", f"{self.shard.path}, row group {self.number}: some rows are missing")
        return _part(pa.chunked_array(chunks), self.part)


_thread, _lock = threading.local(), threading.Lock()
_held: "weakref.WeakValueDictionary[_RowGroup, pa.ChunkedArray]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class _ParquetCell(InShard):
    rate: Any
    group: _RowGroup

    def fetch(self) -> bytes:
        return _content(self.group.cells()[self.position - self.group.first], self.rate)

    def __str__(self) -> str:
        return f'"{self.group.column}" in row {self.position} of {self.shard.path}'


def parquet_records(path: Path, columns: Columns) -> Iterator[Record]:
    """The media is not read, unless only that tells which cells hold any."""
    try:
        file, first = _parquet(shard := Shard.at(path)), 0
        if file.metadata.num_rows > MAX_ROWS:
            raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows. Split it.")
        layout = _Layout(file.schema_arrow, columns, str(path))
        light = [f"{layout.media}.{part}" for part in ("path", "sampling_rate") if part in layout.parts]
        light += [layout.media] * (layout.is_path and not layout.parts)
        name = ".".join(filter(None, [layout.media, layout.content]))
        leaf = next((n for n, own in enumerate(file.schema) if f"{own.path}.".startswith(f"{name}.")), 0)
        for number in range(file.num_row_groups):
            group, facts = (
                _RowGroup(shard, number, first, layout.media, layout.content),
                file.metadata.row_group(number),
            )
            empty = facts.num_rows if layout.is_path else _empty_cells(facts.column(leaf).statistics, layout)
            mixed = None if empty in (0, facts.num_rows) else group.cells().is_valid().to_pylist()
            cell = partial(_ParquetCell, shard, group=group)
            for batch in file.iter_batches(_BATCH, [number], [*layout.others, *light], use_threads=False):
                at = first - group.first
                filled = mixed[at : at + len(batch)] if mixed else [not empty] * len(batch)
                yield from layout.records(pa.Table.from_batches([batch]), first, filled, cell)
                first += len(batch)
    except (pa.ArrowException, OSError, UnicodeError, ItemError) as error:
        raise InputError(f"{path}: not a Parquet file, or a damaged one ({error}). Copy or fetch it again.") from None
    finally:
        _thread.group = _thread.cells = None


def _empty_cells(statistics: Any, layout: _Layout) -> int | None:
    """None if the statistics do not tell. Those of a waveform count samples."""
    if statistics is None or not statistics.has_null_count or (layout.is_waveform and statistics.null_count):
        return None
    return statistics.null_count
