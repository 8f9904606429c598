import numpy as np
import pytest
import safetensors.numpy
import torch

from accent_torch.errors import InputError
from accent_torch.store.features import Batches
from accent_torch.store.shards import Store

CPU = torch.device("cpu")


def filled(root, *shards):
    store = Store.create(root, {"name": "Test"})
    for entries in shards:
        for key, features in entries.items():
            store.record(key, key, features)
        store.flush()
    return Store(store.folder)


def test_columns_of_every_type_are_read_as_safetensors_reads_them(tmp_path):
    values = np.arange(30).reshape(5, 2, 3) % 7
    columns = {np.dtype(code).name: values.astype(code) for code in "?bhiqBHIQefd"}
    parts = {"a": slice(2), "empty": slice(0), "b": slice(2, 5)}
    store = filled(tmp_path, {key: {c: array[part] for c, array in columns.items()} for key, part in parts.items()})
    (shard,) = store.folder.glob("*.safetensors")
    for column, expected in safetensors.numpy.load_file(shard).items():
        for found, part in zip(store.read(list(parts), column), parts.values(), strict=True):
            np.testing.assert_array_equal(found, expected[part], strict=True)


def test_a_batch_joins_shards_and_reads_only_the_columns_in_use(tmp_path, monkeypatch):
    first, second = ({"x": x, "y": np.zeros(1)} for x in (np.float16([[1, 2]]), np.float32([[3, 4], [5, 6]])))
    store, read, read_into = filled(tmp_path, {"a": first}, {"b": second}), [], Store.read_into
    monkeypatch.setattr(Store, "read_into", lambda *arguments: read.append(arguments[-1]) or read_into(*arguments))
    (batch,) = Batches(store, ["b", "a"], ["x", "y"], CPU)
    assert (batch["x"].lengths.tolist(), len(batch["y"]), read) == ([2, 1], 2, [])
    assert (batch["x"].values.tolist(), batch["x"].sum().tolist()) == ([[3, 4], [5, 6], [1, 2]], [[8, 10], [1, 2]])
    assert read == ["x"]


def test_rows_of_different_shapes_are_not_joined(tmp_path):
    store = filled(tmp_path, {"a": {"x": np.zeros((1, 2))}}, {"b": {"x": np.zeros((1, 3))}})
    with pytest.raises(InputError, match="differ in the shape"):
        next(iter(Batches(store, ["a", "b"], ["x"], CPU)))["x"].sum()
