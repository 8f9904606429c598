"""Recordings' arrays beside a table with a row for each, as Parquet or NumPy files, written as they come."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, repeat
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from accent_torch.errors import InputError
from accent_torch.formats.files import replacing, write_csv

TABLE = "recordings.csv"
Features = Mapping[str, np.ndarray]
_GROUP_BYTES, _GROUP_ROWS = 8 << 20, 10_000


def _with_example(features: Iterable[Features | None]) -> tuple[Features, Iterator[Features | None]]:
    """The first row that has arrays, and all the rows."""
    rest, count = iter(features), 0
    for own in rest:
        if own is not None:
            return own, chain(repeat(None, count), [own], rest)
        count += 1
    return {}, repeat(None, count)


def _nested(array: np.ndarray) -> pa.Array:
    """One row of nested lists. They have no fixed size, since the tracker's landmarks are not a landmark file's."""
    values = pa.array(array.astype(np.float32).ravel() if array.dtype == np.float16 else array.ravel())
    for axis in reversed(range(array.ndim)):
        values = pa.LargeListArray.from_arrays(np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis], values)
    return values


def _groups(features: Iterable[Features | None]) -> Iterator[list[Features | None]]:
    group, size = list[Features | None](), 0
    for own in features:
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group, size = [], 0
        group.append(own)
        size += sum(4 * array.size for array in (own or {}).values())  # Parquet's levels take 4 bytes a value
    yield group


def write_parquet(path: Path, table: pa.Table, features: Iterable[Features | None]) -> None:
    """A row without features has nulls. Half precision becomes single, which every reader knows."""
    example, features = _with_example(features)
    types, first = {name: _nested(array).type for name, array in example.items()}, 0
    schema = pa.schema([*table.schema, *types.items()])
    with replacing(path) as temporary, pq.ParquetWriter(temporary, schema, use_dictionary=table.column_names) as writer:
        for group in _groups(features):
            columns = [
                pa.concat_arrays([pa.nulls(1, kind) if own is None else _nested(own[name]).cast(kind) for own in group])
                for name, kind in types.items()
            ]
            writer.write_table(pa.table([*table.slice(first, len(group)).columns, *columns], schema=schema))
            first += len(group)


def numpy_names(column: str) -> tuple[str, str]:
    """The files of a column's values and of its offsets."""
    stem = re.sub(r"[^\w%-]", "_", column)
    return f"{stem}.npy", f"{stem}.offsets.npy"


class _Growing:
    """A .npy file that grows along its first axis, for which NumPy leaves room in the header."""

    def __init__(self, file: BinaryIO, example: np.ndarray) -> None:
        self.file, self.dtype, self.shape, self.offsets = file, example.dtype, example.shape[1:], [0]
        self.write_header()

    def write_header(self) -> None:
        self.file.seek(0)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.offsets[-1], *self.shape)}
        np.lib.format.write_array_header_1_0(self.file, header)

    def append(self, array: np.ndarray) -> None:
        self.file.write(array.astype(self.dtype, copy=False).tobytes())
        self.offsets.append(self.offsets[-1] + len(array))


def write_numpy(folder: Path, table: pa.Table, features: Iterable[Features | None], stacked: bool) -> None:
    """`stacked` arrays get a row each, NaN where there is none. Others lie end to end, with their offsets beside."""
    write_csv(
        folder / TABLE, table.column_names, (row for part in table.to_batches(_GROUP_ROWS) for row in _rows(part))
    )
    example, features = _with_example(features)
    blank = {name: np.full_like(own, np.nan)[None] if stacked else own[:0] for name, own in example.items()}
    with ExitStack() as stack:
        paths = {name: stack.enter_context(replacing(folder / numpy_names(name)[0])) for name in blank}
        files = {name: _Growing(stack.enter_context(paths[name].open("wb")), blank[name]) for name in blank}
        for number, own in enumerate(features):
            for name, file in files.items():
                array = blank[name] if own is None else own[name][None] if stacked else own[name]
                if array.shape[1:] != file.shape:
                    raise InputError(
                        f'"{name}" has rows of shape {array.shape[1:]} for {table["id"][number]}, and {file.shape} '
                        "for earlier recordings, so they do not fit one array. Give --out a .parquet file."
                    )
                file.append(array)
        for name, file in files.items():
            file.write_header()
            if not stacked:
                np.save(folder / numpy_names(name)[1], np.array(file.offsets, np.int64))


def _rows(batch: pa.RecordBatch) -> Iterator[Sequence[object]]:
    return zip(*(column.to_pylist() for column in batch.columns), strict=True)
