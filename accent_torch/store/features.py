"""Stored features as torch sees them: batches for the heads, and a `Dataset` for users."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from accent_torch.errors import Failure, InputError
from accent_torch.ops.memory import budget
from accent_torch.phonetics import phones
from accent_torch.ragged import Batch, Ragged
from accent_torch.store.keys import go_together
from accent_torch.store.shards import FINGERPRINT, NOTE, Arrays, Slot, Store, feature_sets
from accent_torch.transfer import empty_for_upload, upload


class Deferred(Ragged):
    """Its values are read when they are first asked for, so a pass pays only for the columns that it uses."""

    @classmethod
    def reading(cls, read: Callable[[], Tensor], sizes: list[int], device: torch.device) -> Ragged:
        vars(rows := cls.__new__(cls)).update(_read=read, sizes=sizes, lengths=upload(sizes, device, torch.long))
        return rows

    @cached_property
    def values(self) -> Tensor:
        values = vars(self)["_read"]()
        del vars(self)["_read"]
        return values

    @property
    def device(self) -> torch.device:
        return self.lengths.device

    def with_values(self, values: Tensor) -> Ragged:
        vars(other := super().with_values(values)).pop("_read", None)
        return other


class Batches:
    """The given entries in order, a bounded number of bytes at a time. It can be iterated again and again."""

    def __init__(self, store: Store, keys: Sequence[str], columns: Collection[str], device: torch.device) -> None:
        self.store, self.columns, self.device = store, columns, device
        self.parts: list[list[str]] = []
        filled = most = min(16 << 20, budget(device) // 16)  # a head's work on a batch takes several times its size
        for key in keys:
            size = sum(store.entries[key][column].nbytes for column in columns)
            if not self.parts or filled + size > most:
                self.parts.append([])
                filled = 0
            self.parts[-1].append(key)
            filled += size
        self._only: Batch | None = None

    def __iter__(self) -> Iterator[Batch]:
        for keys in self.parts:
            batch = self._only or {column: self._deferred(keys, column) for column in self.columns}
            if len(self.parts) == 1:
                self._only = batch
            yield batch

    def _deferred(self, keys: Sequence[str], column: str) -> Ragged:
        slots = [self.store.entries[key][column] for key in keys]
        return Deferred.reading(partial(self._read, slots, column), [slot.rows for slot in slots], self.device)

    def _read(self, slots: Sequence[Slot], column: str) -> Tensor:
        edges, layout = [0, *accumulate(slot.rows for slot in slots)], self.store.layout(slots[0].shard, column)
        array = (joined := empty_for_upload((edges[-1], *layout.shape), layout.dtype, self.device)).numpy()
        self.store.read_into([array[first:stop] for first, stop in pairwise(edges)], slots, column)
        return upload(joined, self.device)


def with_phones_as_text(arrays: Arrays) -> Arrays:
    if "phone" not in arrays:
        return arrays
    return arrays | {"phone": np.array([phones.decode(code) for code in arrays["phone"].tolist()], "U4")}


class FeatureStore(Dataset[dict[str, Tensor]]):
    """A store, read-only. Index it by position or by id for tensors, or call `arrays` for NumPy.

    `name` chooses among several sets of features in one store; the start of a set's folder name is enough.
    """

    def __init__(self, path: str | Path, name: str = "") -> None:
        sets = feature_sets(Path(path))
        matches = [
            folder for folder in sets if folder.startswith(name) and (name or not folder.startswith("Augmented"))
        ]
        if len(matches) != 1:
            listed = "".join(f"\n  {folder}: {settings}" for folder, settings in sets.items()) or " none"
            raise InputError(f"{path}: choose one set of features with `name`. It holds:{listed}")
        self.settings = sets[matches[0]]
        self._store = store = Store(Path(path) / matches[0])
        self.ids: list[str] = sorted(row_id for row_id, key in store.names.items() if key in store.entries)
        self.failures: dict[str, Failure] = {
            row_id: store.failures[key]
            for row_id, key in store.names.items()
            if key in store.failures and key not in store.entries
        }

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, item: int | str) -> dict[str, Tensor]:
        return {column: torch.from_numpy(array) for column, array in self._read(item).items()}

    def arrays(self, item: int | str) -> Arrays:
        """As indexing, but NumPy arrays, with `phone` as text."""
        return with_phones_as_text(self._read(item))

    def _read(self, item: int | str) -> Arrays:
        if isinstance(item, str) and item in self.failures:
            raise KeyError(f"{item} failed: {self.failures[item]}")
        store, name = self._store, item if isinstance(item, str) else self.ids[item]
        keys = [store.names[name]]
        for key in reversed(store.former.get(name, [])):  # other runs may have stored other columns for this row
            if key in store.entries and all(
                go_together(key, other) and self._equally_long(key, other) for other in keys
            ):
                keys.append(key)
        owners = {column: key for key in reversed(keys) for column in store.entries[key]}
        return {
            column: store.read([key], column)[0] for column, key in owners.items() if column not in (FINGERPRINT, NOTE)
        }

    def _equally_long(self, *keys: str) -> bool:
        first, second = (self._store.entries[key] for key in keys)
        return all(
            first[column].rows == second[column].rows
            for column in first.keys() & second.keys()
            if column != NOTE and first[column].rows and second[column].rows
        )
