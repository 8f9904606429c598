"""What `export` writes, against the store and `model.embed`, as read by NumPy, pandas and pyarrow."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_csv, records, run, write_records

import accent_torch
from accent_torch.errors import InputError
from accent_torch.formats.exports import write_numpy, write_parquet


@pytest.fixture
def manifest(corpus, tmp_path):
    """The first row fails."""
    rows = [row | {"id": f"r{n}", "age": f"0{n}", "status": "=own"} for n, row in enumerate(records(corpus)[:4])]
    rows[0]["path"] = "gone.wav"
    return write_records(tmp_path / "m.csv", rows)


def test_embeddings_are_those_of_python(manifest, phonetic_model, store, tmp_path):
    for out in ("e.parquet", "e"):
        assert (
            run("export", ckpt_path=phonetic_model, data_manifest=manifest, data_store=store, out=tmp_path / out) == 0
        )
    with pytest.warns(UserWarning, match="missing file"):
        expected = accent_torch.load(phonetic_model).embed(manifest, store=store).numpy()
    np.testing.assert_array_equal(np.load(tmp_path / "e/embedding.npy", mmap_mode="r"), expected)
    frame, listed = pd.read_parquet(tmp_path / "e.parquet"), read_csv(tmp_path / "e/recordings.csv")
    assert frame.embedding[0] is None
    np.testing.assert_array_equal(np.stack(frame.embedding[1:]), expected[1:])
    assert [status[:12] for status in frame.status] == ["missing file", "ok", "ok", "ok"]
    assert (list(frame.age), frame.manifest_status[1], frame.speaker[2]) == (
        ["00", "01", "02", "03"],
        "=own",
        "speaker01",
    )
    assert listed == frame.drop(columns="embedding").assign(manifest_status="'=own").to_dict("records")


@pytest.mark.parametrize(("recipe", "columns"), [("phonetic", "vector,phone,time"), ("visual-paper", "roi,landmarks")])
def test_columns_are_those_of_the_store(manifest, tmp_path, recipe, columns):
    options, names = {"config": recipe, "data_manifest": manifest, "data_store": tmp_path / "store"}, columns.split(",")
    for out in ("f.parquet", "f"):
        assert run("export", columns=columns, out=tmp_path / out, **options) == 0
    stored, table = accent_torch.open_store(tmp_path / "store"), pq.read_table(tmp_path / "f.parquet")
    for name in names:
        values, offsets = (np.load(tmp_path / f"f/{name}{kind}.npy") for kind in ("", ".offsets"))
        assert (table[name][0].as_py(), offsets[1], offsets[-1]) == (None, 0, len(values))
        for row in (1, 2, 3):
            np.testing.assert_array_equal(values[offsets[row] : offsets[row + 1]], stored.arrays(f"r{row}")[name])
            np.testing.assert_array_equal(table[name][row].as_py(), stored.arrays(f"r{row}")[name])
    assert run("export", columns=names[0], mean=True, out=tmp_path / "f", **options) == 0
    assert sorted(file.name for file in (tmp_path / "f").glob("*.npy")) == [f"{names[0]}.npy"]
    expected = np.nanmean(stored.arrays("r2")[names[0]], 0)
    np.testing.assert_allclose(np.load(tmp_path / f"f/{names[0]}.npy")[2], expected, atol=1e-4)


def test_a_recipe_alone_embeds_a_parquet_corpus_with_its_typed_columns(unseen, encoder, tmp_path):
    rows = [{"audio": {"bytes": (unseen.parent / row["path"]).read_bytes()}} for row in read_csv(unseen)]
    pq.write_table(pa.Table.from_pylist([row | {"age": 20 + n} for n, row in enumerate(rows)]), tmp_path / "c.parquet")
    options = {"config": "pooled", "model_frontend_model": encoder, "data_manifest": tmp_path / "c.parquet"}
    assert run("export", out=tmp_path / "e.parquet", **options) == 0
    assert run("export", columns="stretches:2", mean=True, out=tmp_path, **options) == 0
    frame = pd.read_parquet(tmp_path / "e.parquet")
    assert list(frame.age) == [20, 21, 22, 23]
    np.testing.assert_allclose(np.stack(frame.embedding), np.load(tmp_path / "stretches_2.npy"), atol=1e-6)


def test_a_fused_model_joins_its_streams(manifest, tmp_path):
    model = accent_torch.load(checkpoint := Path(__file__).parent / "released/6a5ae0d/audiovisual.ckpt")
    options = {"ckpt_path": checkpoint, "data_manifest": manifest, "data_store": tmp_path / "store"}
    assert run("export", out=tmp_path, **options) == 0
    good = records(manifest)[1:]
    expected = np.hstack([stream.embed(good, store=tmp_path / "store") for stream in (model.sound, model.lips)])
    np.testing.assert_array_equal(np.load(tmp_path / "embedding.npy")[1:], expected)
    assert run("export", columns="[stretch,lips_time]", out=tmp_path / "f.parquet", **options) == 0
    assert pq.read_schema(tmp_path / "f.parquet").names[-2:] == ["stretch", "lips_time"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "e.npy"}, "a .parquet file, or a folder"),
        ({"out": "mine.parquet"}, "not written by this version"),
        ({"columns": "roi"}, "roi"),
        ({"mean": True}, "--mean averages"),
    ],
)
def test_mistakes(manifest, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.parquet").write_text("mine")
    assert run("export", config="phonetic", data_manifest=manifest, **{"out": "e"} | options) == 1
    assert message in capsys.readouterr().err


def test_rows_of_other_shapes_fit_parquet_only(tmp_path):
    features = [{"points": np.ones(shape, np.float16)} for shape in ((2, 5, 3), (1, 4, 2), (0, 4, 2))]
    write_parquet(tmp_path / "p.parquet", table := pa.table({"id": ["a", "b", "c"]}), features)
    assert pq.read_table(tmp_path / "p.parquet")["points"].to_pylist() == [f["points"].tolist() for f in features]
    with pytest.raises(InputError, match=r"\(4, 2\) for b"):
        write_numpy(tmp_path, table, features, stacked=False)


@pytest.mark.parametrize("parquet", [False, True])
def test_the_writers_hold_little(tmp_path, parquet):
    held = []

    def features():
        for _ in range(100):
            held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
            yield {"x": np.zeros((256, 1024), np.float32)}

    tracemalloc.start()
    table = pa.table({"id": range(100)})
    write_parquet(tmp_path / "x", table, features()) if parquet else write_numpy(tmp_path, table, features(), False)
    tracemalloc.stop()
    assert len(held) == 100 and max(held) - held[0] < 40 << 20  # of 100 MB
