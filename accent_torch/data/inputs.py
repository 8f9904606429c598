"""Rows from whatever a Python program holds. pandas, datasets and torch are recognised without importing them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from accent_torch.data.locations import corpus_records, is_corpus
from accent_torch.data.manifest import Row, rows_from_paths, rows_of
from accent_torch.data.records import AUDIO_SUFFIXES, SPLITS, VIDEO_SUFFIXES, Columns, Record, as_text, is_missing
from accent_torch.data.sources import Encoded, Source, Unavailable, Waveform, as_array, is_tensor
from accent_torch.errors import Failure, InputError

_ORIGIN = "the inputs"
_BYTES = bytes | bytearray | memoryview
_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_KINDS = "a path, bytes, an array or tensor, a dict, a DataFrame, a datasets.Dataset, or a list of those"


def rows_from(
    inputs: Any, sample_rate: int | None = None, columns: Mapping[str, str | None] | None = None
) -> list[Row]:
    """One row for each recording, in order. No media is decoded or copied, except a tensor that is on a GPU.

    `inputs` is one of these, or a list of them:

    - the path of a media file, of a folder, or of anything that `--data.manifest` takes; or a `Row`;
    - the bytes of a media file, or an open binary file;
    - an array or tensor, at `sample_rate`, or a pair of one and its rate. With two axes it is one recording, mono or
      stereo, with the channels first or last. A batch is a list, or has the three axes (recording, channel, sample);
    - a dict with "array" and "sampling_rate", or "bytes", or "path", or with any of those under "audio", and with any
      manifest columns;
    - a DataFrame of such rows, a `datasets.Dataset`, or a `DatasetDict`, whose keys are the splits.

    `columns` maps manifest columns to the inputs' own names. A row with neither an id nor a path is named by its
    position, from 0.
    """
    reader = _Reader(sample_rate, Columns(columns))
    if not (rows := rows_of(reader.records(inputs))):
        raise InputError("There are no recordings in the inputs.")
    reader.columns.check(rows[0].manifest or _ORIGIN)
    if sample_rate is not None and not reader.has_waveforms:
        raise InputError("sample_rate would have no effect: only waveforms need one. Leave it out.")
    return rows


def _is_array(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUST")


def _is_media_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() in AUDIO_SUFFIXES | VIDEO_SUFFIXES


def _is_dataset(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("features", "with_format", "__len__"))


def _is_one_recording(value: Any) -> bool:
    """Bytes, an open file, torchcodec's decoder, or a list of samples."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Number)
    return isinstance(value, _BYTES) or hasattr(value, "read") or hasattr(value, "get_all_samples")


class _Reader:
    def __init__(self, rate: int | None, columns: Columns) -> None:
        self.rate, self.columns, self.count, self.has_waveforms = rate, columns, 0, False

    def records(self, item: Any, among_files: bool = False) -> Iterator[Record | Row]:
        if isinstance(item, Row):
            self.count += 1
            yield item
        elif isinstance(item, str | os.PathLike):
            self.count += 1
            if is_corpus(path := Path(item)) and not (among_files and path.suffix.lower() in _TABLES):
                yield from corpus_records(path, self.columns)
            else:
                yield from (row._replace(id="") for row in rows_from_paths([path]))
        elif _is_dataset(item):
            yield from self._dataset(item, "the dataset")
        elif isinstance(item, Mapping) and item and all(map(_is_dataset, item.values())):
            yield from self._splits(item)
        elif hasattr(item, "itertuples"):
            yield from (self._record(dict(zip(item.columns, own, strict=True))) for own in item.itertuples(False, None))
        elif isinstance(item, Mapping):
            yield self._record(item)
        elif _is_array(item):
            yield from self._array(as_array(item), None)
        elif pair := _with_rate(item):
            yield from self._array(as_array(pair[0]), pair[1])
        elif _is_one_recording(item):
            yield self._record({"audio": item}, bare=True)
        elif isinstance(item, Iterable):
            # A shell's * gives the tables that lie beside recordings too.
            among = any(map(_is_media_path, items := list(item)))
            yield from (record for own in items for record in self.records(own, among))
        else:
            raise InputError(f"{_ORIGIN}, row {self.count}: {type(item).__name__} is not {_KINDS}.")

    def _dataset(self, dataset: Any, origin: str) -> Iterator[Record]:
        from accent_torch.data.arrow import dataset_records  # pyarrow takes 0.15 s to import

        records, has_waveforms = dataset_records(dataset, self.columns, self.rate, origin)
        self.has_waveforms |= has_waveforms
        return records

    def _splits(self, datasets: Mapping[str, Any]) -> Iterator[Record]:
        named = len(datasets) > 1 and "split" not in self.columns.given
        for name, dataset in datasets.items():
            if named and str(name).casefold() not in SPLITS:
                raise InputError(f'The split "{name}" is not train, validation or test. Give only those, or one split.')
            for record in self._dataset(dataset, f'the dataset "{name}"'):
                yield record._replace(cells={"split": str(name)} | record.cells) if named else record

    def _array(self, array: np.ndarray, rate: Any) -> Iterator[Record]:
        if array.ndim == 2 and min(array.shape) > 2:
            raise InputError(
                f"{_ORIGIN}, row {self.count}: the shape {array.shape} may be a batch, or one recording's channels. "
                'Give list(batch) for a batch, or {"array": samples} for one recording.'
            )
        for samples in array if array.ndim == 3 else [array]:
            yield self._record({"audio": samples, "sampling_rate": rate}, bare=True)

    def _record(self, given: Mapping[Any, Any], bare: bool = False) -> Record:
        place, fields = f"{_ORIGIN}, row {self.count}", dict(given) if bare else self.columns.folded(given)
        usual = ["audio", "video", "array", "bytes", *self.columns.usual["path"]]
        names = self.columns.usual["path"] if "path" in self.columns.given and not bare else usual
        if not (names := [name for name in names if name in fields]):
            raise InputError(
                f'{place}: no "audio", "array", "bytes" or "path" among {", ".join(list(fields)[:40]) or "its keys"}. '
                'If the recording has another name, give columns={"path": NAME}.'
            )
        name = next((name for name in names if not is_missing(fields[name])), names[0])
        try:
            path, source = self._media(fields.pop(name), fields)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        cells = self.columns.cells(fields, place) | ({"path": path} if path else {})
        if source is None and "path" not in cells:
            source = Unavailable(Failure("no audio", "the cell is empty"))
        self.count += 1
        return Record(_ORIGIN, self.count - 1, cells, source, "row")

    def _media(self, value: Any, beside: Mapping[str, Any]) -> tuple[str, Source | None]:
        """Its path or name, if it has one, and its content, if that is here."""
        if isinstance(value, Mapping):
            content = next((value[key] for key in ("array", "bytes") if not is_missing(value.get(key))), None)
            return as_text(value.get("path")) or "", self._media(content, {**beside, **value})[1]
        if is_missing(value) or isinstance(value, str | os.PathLike):
            return as_text(value) or "", None
        if hasattr(value, "read") and not isinstance(value := value.read(), bytes):
            raise ValueError('the file is open as text. Open it with "rb".')
        if isinstance(value, _BYTES):
            return "", Encoded(bytes(value))
        rate = next((beside[key] for key in ("sampling_rate", "sample_rate") if not is_missing(beside.get(key))), None)
        if hasattr(value, "get_all_samples"):  # torchcodec's decoder, which a row of a dataset holds
            value, rate = (decoded := value.get_all_samples()).data, decoded.sample_rate
        value, rate = _with_rate(value) or (value, as_array(rate).item() if is_tensor(rate) else rate)
        if None not in (rate, self.rate) and rate != self.rate:
            raise ValueError(f"its own rate is {rate}, but sample_rate is {self.rate}. Leave out sample_rate.")
        self.has_waveforms = True
        return "", Waveform.of(value, self.rate if rate is None else rate)


def _with_rate(item: Any) -> tuple[Any, Any] | None:
    """torchaudio, librosa and soundfile load (samples, rate), and SciPy (rate, samples)."""
    if isinstance(item, tuple) and len(item) == 2:
        for samples, rate in (item, item[::-1]):
            if _is_array(samples) and isinstance(rate, Number):
                return samples, rate
    return None
