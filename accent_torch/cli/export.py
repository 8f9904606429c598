"""`accent-torch export`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.job import Job, any_succeeded, remarks
from accent_torch.data.manifest import MIX, Row
from accent_torch.data.other_columns import other_columns
from accent_torch.data.records import COLUMNS
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.workspace import Extracted
from accent_torch.formats.exports import TABLE, Features, numpy_names, write_numpy, write_parquet
from accent_torch.formats.outputs import Outputs
from accent_torch.heads import Head
from accent_torch.model.classifier import Classifier
from accent_torch.model.embeddings import embeddings
from accent_torch.ragged import Ragged
from accent_torch.store.features import with_phones_as_text

_EMBEDDING, _PREFIXES = "embedding", ("", "lips_")


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("media", nargs="*", help="Files and folders, in place of a manifest.")
    add("--out", type=str, required=True, help="A .parquet file, or a folder for NumPy files and recordings.csv.")
    add("--ckpt_path", type=str | None, help="A model.ckpt written by `fit`, in place of --config.")
    add("--columns", default="", help="The front end's columns, such as vector,phone,time, in place of embeddings.")
    add("--mean", type=bool, default=False, help="Average each of the --columns over the recording.")


class _Columns(Head):
    """In the place of a head, it asks the front end for the user's columns."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    @property
    def columns(self) -> list[str]:
        return self.names

    def fit(self, *_: Any, **__: Any) -> Any:
        raise TypeError("It scores nothing.")

    forward = fit


def run(given: Namespace, job: Job) -> None:
    model = job.restore(given.ckpt_path) if given.ckpt_path else job.unfitted()
    names, path = list(dict.fromkeys(re.findall(r"[^][,\s'\"]+", given.columns))), Path(given.out)
    if given.mean and (not names or "phone" in names):
        raise InputError("--mean averages --columns that hold numbers. Name some, and not phone.")
    streams = _streams(model.streams, names, fitted=bool(given.ckpt_path))
    rows, outputs = job.read(given.media), _outputs(path, names or [_EMBEDDING])
    with job.workspace(outputs.folder) as workspace:
        parts = {}
        for prefix, stream in streams.items():
            trains_aligner = not given.ckpt_path and stream.frontend.phones_needed == "always"
            parts[prefix] = stream.to(job.device).extract(workspace, rows, range(len(rows)) if trains_aligner else None)
        results = zip(*(part.results for part in parts.values()), strict=True)
        failures = [next((result for result in own if isinstance(result, Failure)), None) for own in results]
        whole = next(iter(parts.values()))._replace(parts=[s for p in parts.values() for s in p.streams])
        outcomes, said = list(zip(rows, failures, strict=True)), remarks(whole, model.streams[0].aligner)
        if job.writes and any_succeeded(outcomes):
            if names:
                features = _stored(streams, parts, failures, given.mean)
            else:
                vectors = embeddings([stream.head for stream in streams.values()], list(parts.values()))
                features = (None if isinstance(own, Failure) else {_EMBEDDING: own.numpy()} for own in vectors)
            table = _table(job, rows, failures, whole.notes(), names or [_EMBEDDING])
            with outputs, workspace.progress("Writing", len(rows)) as advance:
                counted = _counted(features, advance)
                if outputs.folder == path:
                    write_numpy(outputs.staging, table, counted, stacked=given.mean or not names)
                else:
                    write_parquet(outputs.staging / path.name, table, counted)
    job.close("Exported", outcomes, said, path)


def _streams(streams: Sequence[Classifier], names: Sequence[str], fitted: bool) -> dict[str, Classifier]:
    """Those that give something, by the prefix of their columns. A head that is not fitted gives its first column."""
    found = {}
    for prefix, stream in zip(_PREFIXES, streams, strict=False):
        own = [n.removeprefix(prefix) for n in names if len(streams) == 1 or n.startswith("lips_") == bool(prefix)]
        if fitted and not names:
            found[prefix] = stream
        elif own or not names:
            found[prefix] = Classifier(stream.frontend, _Columns(own or stream.head.columns[:1]), stream.aligner)
    return found


def _outputs(path: Path, names: Iterable[str]) -> Outputs:
    if path.suffix.lower() == ".parquet" and not path.is_dir():
        return Outputs(path.parent, path.name)
    if path.suffix.lower() in (".parquet", ".npy", ".npz", ".csv", ".tsv", ".json", ".jsonl", ".pt", ".h5", ".arrow"):
        raise InputError(f"Give --out a .parquet file, or a folder for NumPy files, such as {path.with_suffix('')}.")
    outputs = Outputs(path, TABLE, *(file for name in names for file in numpy_names(name)))
    if TABLE in outputs.sources:  # an earlier export's arrays would not match the new table
        outputs.claim(*(name for name in outputs.sources if name.endswith(".npy") and "/" not in name))
    return outputs


def _stored(
    streams: dict[str, Classifier], parts: dict[str, Extracted], failures: Sequence[Failure | None], mean: bool
) -> Iterator[Features | None]:
    for index, failure in enumerate(failures):
        arrays: dict[str, np.ndarray] = {}
        for prefix, part in () if failure else parts.items():
            own = {name: part.store.read([str(part.results[index])], name)[0] for name in streams[prefix].head.columns}
            arrays |= {
                prefix + name: _mean(array) if mean else array for name, array in with_phones_as_text(own).items()
            }
        yield arrays or None


def _counted(features: Iterable[Features | None], advance: Callable[[], None]) -> Iterator[Features | None]:
    for own in features:
        yield own
        advance()


def _mean(array: np.ndarray) -> np.ndarray:
    return Ragged.from_arrays([array.astype(np.float32)]).mean().numpy().reshape(array.shape[1:] or 1)


def _table(
    job: Job, rows: Sequence[Row], failures: Sequence[Failure | None], notes: dict[int, str], features: Sequence[str]
) -> pa.Table:
    """The manifest's columns that hold anything, and how each row went."""
    cells: dict[str, list[Any]] = {name: [getattr(row, name) for row in rows] for name in COLUMNS}
    cells["channel"] = [None if own is None else "mix" if own == MIX else str(own) for own in cells["channel"]]
    cells = {name: own for name, own in cells.items() if any(own) or (name == "track" and 0 in own)}
    cells |= other_columns(rows, (job.corpus.columns or {}).get("path") or (job.corpus.columns or {}).get("audio"))
    ours = {"status": [str(failure or "ok") for failure in failures]}
    ours |= {"note": [notes.get(index, "") for index in range(len(rows))]} if notes else {}
    taken = {*ours, *features}
    cells = {f"manifest_{name}" if name in taken else name: own for name, own in cells.items()} | ours
    return pa.table({name: _column(own) for name, own in cells.items()})


def _column(values: Sequence[Any]) -> pa.Array:
    """As text, if it mixes types or holds a file name that is not UTF-8."""
    with suppress(pa.ArrowException, UnicodeError, OverflowError):
        return pa.array(values)
    return pa.array([None if own is None else str(own).encode(errors="backslashreplace") for own in values], "string")
