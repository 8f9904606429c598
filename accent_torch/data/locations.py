"""From what `--data.manifest` names to its records."""

from collections.abc import Iterator
from pathlib import Path

from accent_torch.data.records import Columns, Record
from accent_torch.formats.tables import read_table


def is_corpus(path: Path) -> bool:
    return path.name.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet"))


def corpus_records(path: Path, columns: Columns) -> Iterator[Record]:
    if path.suffix == ".parquet":
        from accent_torch.data.arrow import parquet_records

        yield from parquet_records(path, columns)
        return
    names = [name for names in columns.exact.values() for name in names]
    for line, fields in read_table(path, columns.given.get("path") or "path", names):
        columns.saw(fields)
        yield Record(str(path), line, columns.cells(fields, "", exact=True))
