"""The columns of a corpus that mean nothing to this package, for an export to carry along."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from accent_torch.data.manifest import Row
from accent_torch.data.records import COLUMNS, FILE_NAMES
from accent_torch.formats.files import read_head, read_text
from accent_torch.formats.tables import column_names, is_json, json_objects, read_table

Fields = Iterable[tuple[int, dict[str, Any]]]  # each with its row's `line`


def other_columns(rows: Sequence[Row], path_column: str | None = None) -> dict[str, list[Any]]:
    """Those that hold text or numbers, from tables, JSON Lines and Parquet. Only Parquet's cells have types."""
    places: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, row in enumerate(rows):
        places[row.manifest][row.line].append(index)
    found: dict[str, list[Any]] = defaultdict(lambda: [None] * len(rows))
    for origin, lines in places.items():
        if not (path := Path(origin)).is_file():
            continue
        in_lines = rows[next(iter(lines.values()))[0]].unit == "line"
        for line, fields in _listed(path, path_column) if in_lines else _parquet(path):
            for name, value in fields.items():
                if name.strip().casefold() not in COLUMNS and not isinstance(value, list | dict):
                    for index in lines.get(line, ()):
                        found[name][index] = value
    return dict(found)


def _listed(path: Path, path_column: str | None) -> Fields:
    if is_json(text := read_text(path)):
        return json_objects(path, text, arrays=True)
    keys = [path_column.casefold()] if path_column else ["path", *FILE_NAMES, "audio_filepath"]
    header = column_names(path, text, keys)
    names = [name for name in header if name and header.count(name) == 1]
    key = next(key for key in keys if key in header)
    return read_table(path, key, names, {"client_id", "up_votes"} <= {*header}, text)  # Common Voice quotes nothing


def _parquet(path: Path) -> Fields:
    if not read_head(path).startswith(b"PAR1"):
        return ()
    file = pq.ParquetFile(pa.OSFile(str(path)))
    plain = [own.name for own in file.schema_arrow if not (own.type.num_fields or "binary" in str(own.type))]
    return enumerate(fields for batch in file.iter_batches(columns=plain) for fields in batch.to_pylist())
