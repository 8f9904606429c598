"""The feature store: immutable safetensors shards, each with its part of the index beside it.

Writers only ever add files under new names, and a shard counts once its index file exists. So there are no locks, any
number of jobs can share a store, also on a network file system, and a killed job loses only what it had not flushed.
A shard is checked against its index's checksum before its first use.
"""

import hashlib
import json
import math
import re
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from accent_torch.errors import Failure, InputError
from accent_torch.formats.files import is_writable, write_file
from accent_torch.store.digests import Digests

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]
FINGERPRINT, NOTE = "_fingerprint", "_note"  # columns that are not features
_SHARD_BYTES = 32 << 20
_DTYPES = {f"{own.kind.upper()}{8 * own.itemsize}": own for own in map(np.dtype, "bhiqBHIQefdF")} | {
    "BOOL": np.dtype(bool)
}


class Slot(NamedTuple):
    """Where one column of one entry lies."""

    shard: str
    first: int
    rows: int
    nbytes: int


class Layout(NamedTuple):
    """How one column lies in a shard."""

    offset: int  # in bytes
    dtype: np.dtype
    rows: int
    shape: tuple[int, ...]  # of a row


def _layouts(path: Path) -> dict[str, Layout]:
    """From the header of a safetensors file: its length in eight bytes, and then JSON."""
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        header = json.loads(file.read(size))
    return {
        name: Layout(8 + size + own["data_offsets"][0], _DTYPES[own["dtype"]], own["shape"][0], tuple(own["shape"][1:]))
        for name, own in header.items()
        if name != "__metadata__"
    }


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _checksum(content: bytes, entries: object) -> int:
    return zlib.crc32(json.dumps(entries).encode(), zlib.crc32(content))


def feature_sets(root: Path) -> dict[str, dict[str, Any]]:
    """The settings of each set of features in a store, by the name of its folder."""
    marker = root / "store.json"
    try:
        version = json.loads(marker.read_bytes())["format_version"]
        if version != FORMAT_VERSION:
            raise InputError(f"{root}: store format {version} is newer than this accent-torch reads. Upgrade it.")
        return {file.parent.name: json.loads(file.read_bytes()) for file in sorted(root.glob("*/settings.json"))}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{root}: not a feature store, or its store.json or a settings.json is damaged.") from None


class Store:
    """The features that one front end, with one set of settings and weights, has put in a store."""

    def __init__(self, folder: Path, read_only: Path | None = None) -> None:
        """It also serves what the folder `read_only` has."""
        self.folder, self.folders = folder, list(filter(None, [read_only, folder]))
        self.entries: dict[str, dict[str, Slot]] = {}
        self.failures: dict[str, Failure] = {}
        self.names: dict[str, str] = {}  # the key that each row id last had
        self.former: dict[str, list[str]] = defaultdict(list)  # and those before it
        self.digests = Digests()
        self._folder_of: dict[str, Path] = {}  # by shard
        self._intact: dict[str, bool] = {}
        self._layouts: dict[str, dict[str, Layout]] = {}
        self._opened = self._flushed = time.monotonic()
        self._clear_pending()
        self.refresh()

    @classmethod
    def create(cls, root: Path, settings: Mapping[str, Any], spare: Path | None = None) -> "Store":
        """Open the set for these settings, making the store and the set if need be.

        If that cannot be written to, what is new goes to the store `spare`.
        """
        name = f"{settings['name']}-{digest_of(settings)[:12]}"
        if spare and not is_writable(root / name):
            if (root / "store.json").exists():
                feature_sets(root)  # which refuses a newer format
            return cls(cls.create(spare, settings).folder, root / name)
        if not (root / "store.json").exists():
            write_file(root / "store.json", json.dumps({"format_version": FORMAT_VERSION}))
        if name not in feature_sets(root):
            write_file(root / name / "settings.json", json.dumps(settings, indent=2))
        for leftover in (root / name).glob(".*.partial"):
            with suppress(OSError):
                if leftover.stat().st_mtime < time.time() - 24 * 3600:  # a younger one may be another job's
                    leftover.unlink()
        return cls(root / name)

    def refresh(self) -> None:
        """Take in the shards written since the last look. A damaged or missing one counts as never written."""
        for file in (file for folder in self.folders for file in sorted(folder.glob("*.index.json"))):
            shard = file.name.removesuffix(".index.json")
            if shard not in self._folder_of and re.fullmatch(r"[0-9a-f-]+", shard):
                with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                    self._merge(file.parent, shard, json.loads(file.read_bytes()))

    def _merge(self, folder: Path, shard: str, index: dict[str, Any]) -> None:
        self._folder_of[shard] = folder
        self.digests.known.update(index["digests"])
        for name in index["names"].keys() & self.names.keys():
            self.former[name].append(self.names[name])
        self.names.update(index["names"])
        self.failures.update({key: Failure(*failure) for key, failure in index["failures"].items()})
        if index["entries"] and self._path(shard).stat().st_size == index["shard_bytes"]:
            for key, columns in index["entries"].items():
                slots = {column: Slot(shard, *place) for column, place in columns.items()}
                self.entries[key] = self.entries.get(key, {}) | slots

    def has(self, key: str, columns: Collection[str]) -> bool:
        slots = self.entries.get(key, {})
        return bool(slots) and all(column in slots and self._is_intact(slots[column].shard) for column in columns)

    def _path(self, shard: str, suffix: str = "safetensors") -> Path:
        return self._folder_of[shard] / f"{shard}.{suffix}"

    def _is_intact(self, shard: str) -> bool:
        """Shards from before version 0.3 have no checksum."""
        if shard not in self._intact:
            try:
                index = json.loads(self._path(shard, "index.json").read_bytes())
                found = "checksum" in index and _checksum(self._path(shard).read_bytes(), index["entries"])
                self._intact[shard] = found == index.get("checksum", False)
            except (FileNotFoundError, ValueError):
                self._intact[shard] = False
        return self._intact[shard]

    def record(self, name: str, key: str, result: Arrays | Failure | None) -> None:
        """Note a row's key and, unless the store had it already, its features or its failure."""
        if self.names.get(name) != key:
            self._names[name] = key
        if isinstance(result, Failure):
            if self.failures.get(key) != result:
                self._failures[key] = [result.reason, result.detail]
        elif result is not None:
            self._features[key] = result
            self._bytes += sum(array.nbytes for array in result.values())
        # Often at first, so that a short job also gets on; once a minute later, so that a long one makes few files.
        now = time.monotonic()
        if self._bytes >= _SHARD_BYTES or now - self._flushed > min(60, max(1, (now - self._opened) / 10)):
            self.flush()

    def flush(self) -> None:
        self._flushed, digests = time.monotonic(), self.digests.take_new()
        # A shard's column has one shape, and rows differ: the tracker's points are not those of a landmark file.
        alike: dict[object, dict[str, Arrays]] = defaultdict(dict)
        for key, features in self._features.items():
            alike[tuple((name, array.shape[1:], array.dtype) for name, array in features.items())][key] = features
        rest = {"failures": self._failures, "names": self._names, "digests": digests}
        self._clear_pending()
        *earlier, last = list(alike.values()) or [{}]
        for own in earlier:
            self._write(own, {name: {} for name in rest})
        if last or any(rest.values()):
            self._write(last, rest)

    def _write(self, stored: dict[str, Arrays], rest: Mapping[str, Any]) -> None:
        shard = f"{time.time_ns():016x}-{uuid.uuid4().hex[:8]}"  # sorts by time, so the latest record of an id wins
        columns: dict[str, list[np.ndarray]] = defaultdict(list)
        filled: dict[str, int] = defaultdict(int)
        entries: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for key, features in stored.items():
            for column, array in features.items():
                entries[key][column] = [filled[column], len(array), array.nbytes]
                columns[column].append(array)
                filled[column] += len(array)
        content = safetensors.numpy.save({column: np.concatenate(arrays) for column, arrays in columns.items()})
        index = {"shard_bytes": len(content), "checksum": _checksum(content, entries), "entries": entries, **rest}
        if entries:
            write_file(self.folder / f"{shard}.safetensors", content)
        write_file(self.folder / f"{shard}.index.json", json.dumps(index, separators=(",", ":")))
        self._intact[shard] = True
        self._merge(self.folder, shard, index)

    def _clear_pending(self) -> None:
        self._features: dict[str, Arrays] = {}
        self._failures: dict[str, list[str]] = {}
        self._names: dict[str, str] = {}
        self._bytes = 0

    def entry(self, key: str) -> Arrays:
        return {
            column: self.read([key], column)[0] for column in self.entries[key] if column not in (FINGERPRINT, NOTE)
        }

    def read(self, keys: Sequence[str], column: str) -> list[np.ndarray]:
        """One column of each entry."""
        slots = [self.entries[key][column] for key in keys]
        layouts = (self.layout(slot.shard, column) for slot in slots)
        arrays = [np.empty((slot.rows, *own.shape), own.dtype) for slot, own in zip(slots, layouts, strict=True)]
        self.read_into(arrays, slots, column)
        return arrays

    def layout(self, shard: str, column: str) -> Layout:
        try:
            if shard not in self._layouts and self._is_intact(shard):
                self._layouts[shard] = _layouts(self._path(shard))
            return self._layouts[shard][column]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._damaged(shard) from None

    def read_into(self, arrays: Sequence[np.ndarray], slots: Sequence[Slot], column: str) -> None:
        """Fill contiguous arrays straight from the files. Slices from safetensors would have to be copied again."""
        by_shard: dict[str, list[tuple[Slot, Any]]] = defaultdict(list)
        for slot, array in zip(slots, arrays, strict=True):
            by_shard[slot.shard].append((slot, array))
        for shard, own in by_shard.items():
            offset, dtype, rows, shape = self.layout(shard, column)
            if own[0][1].shape[1:] != shape:
                raise InputError(f'{self.folder}: its rows differ in the shape of "{column}".')
            row_bytes = dtype.itemsize * math.prod(shape)
            with self._path(shard).open("rb") as file:
                for slot, array in own:
                    file.seek(offset + slot.first * row_bytes)
                    stored = array if array.dtype == dtype else np.empty(array.shape, dtype)
                    if slot.first + slot.rows > rows or file.readinto(stored) != stored.nbytes:
                        raise self._damaged(shard)
                    if stored is not array:
                        array[:] = stored

    def _damaged(self, shard: str) -> InputError:
        return InputError(f"{self._path(shard)}: damaged. Delete it, and its rows are extracted again.")
