import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same, features, read_csv, records, run, write_records

import accent_torch
from accent_torch.data.manifest import read_manifest
from accent_torch.errors import InputError
from accent_torch.frontends import MouthFeatures, SegmentFeatures
from accent_torch.media.decoder import Decoder
from accent_torch.store import digests, shards


@pytest.fixture
def decoded(monkeypatch):
    """The ids of the rows that reach a decoder."""
    ids, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda self, row: ids.append(row.id) or read(self, row))
    return ids


@pytest.fixture
def small(corpus, tmp_path):
    """Three rows whose files may be changed."""
    rows = records(corpus)[:3]
    for row, name in zip(rows, "abc", strict=True):
        row |= {column: shutil.copy(row[column], tmp_path) for column in ("path", "alignment", "landmarks")} | {
            "id": name
        }
    return write_records(tmp_path / "m.csv", rows)


def extract(manifest, config="phonetic", **options):
    return run("extract", config=config, data_manifest=manifest, out=manifest.parent / "store", **options)


def assert_same_store(actual, expected):
    actual, expected = accent_torch.open_store(actual), accent_torch.open_store(expected)
    assert actual.ids == expected.ids != []
    for name in expected.ids:
        assert_same(actual.arrays(name), expected.arrays(name))


def test_a_store_opens_as_a_dataset_and_as_arrays(small):
    assert extract(small) == 0
    assert extract(small, "visual-paper", model_frontend_outputs="[dwt,roi,landmarks]") == 0
    with pytest.raises(InputError, match="choose one"):
        accent_torch.open_store(small.parent / "store")
    sound, lips = (accent_torch.open_store(small.parent / "store", name) for name in ("Segment", "Mouth"))
    assert sound.ids == ["a", "b", "c"]
    assert set(sound.arrays("b")["phone"]) == {"AA", "IY", "UW", "EH", "M", "L", "S"}
    items = list(torch.utils.data.DataLoader(lips, batch_size=None))
    frames = len(items[2]["frame_time"])
    shapes = {"dct": (frames - 1, 32), "dwt": (frames - 1, 64), "roi": (frames, 64, 64), "landmarks": (frames, 68, 2)}
    assert {name: items[2][name].shape for name in shapes} == shapes


def test_only_what_changed_is_extracted_again(small, decoded, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    rows = records(small)
    extract(small)
    assert sorted(decoded) == ["a", "b", "c"]
    with monkeypatch.context() as patch:
        patch.delattr(digests.hashlib, "file_digest")  # a finished corpus is not even read
        decoded.clear()
        assert extract(small, "phonetic-paper") == 0
        assert not decoded

    grid = Path(rows[1]["alignment"])
    before = grid.stat()
    grid.write_text(grid.read_text().replace('"AA"', '"AO"'))
    os.utime(grid, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time, as `cp -p` can leave
    rows[2]["end"] = "2"
    extract(write_records(small, rows))
    assert sorted(decoded) == ["b", "c"]
    assert "AO" in accent_torch.open_store(small.parent / "store").arrays("b")["phone"]
    extract(small, model_frontend_low_hz=100)
    assert len(decoded) == 5


def test_failures_are_recorded_and_retried_on_request(small, decoded):
    Path(records(small)[1]["path"]).write_text("not a video" * 9)
    for options in ({}, {}, {"data_retry_failed": True}):
        assert extract(small, **options) == 0
    assert sorted(decoded) == ["a", "b", "b", "c"]
    assert accent_torch.open_store(small.parent / "store").failures["b"].reason == "not a media file"
    assert [row["id"] for row in read_csv(next(small.parent.glob("store/*/failed.csv")))] == ["b"]


def test_an_upgrade_retries_failures_and_keeps_features(small, decoded, monkeypatch):
    Path(records(small)[1]["path"]).write_text("not a video" * 9)
    extract(small)
    monkeypatch.setattr("accent_torch.extraction.frontend_pass._VERSIONS", ["later"])
    extract(small)
    assert sorted(decoded) == ["a", "b", "b", "c"]


def test_a_damaged_shard_is_extracted_again_and_a_newer_format_is_refused(small, decoded, capsys):
    extract(small)
    for shard in small.parent.glob("store/*/*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:100])
    extract(small)
    assert len(decoded) == 6
    (small.parent / "store/store.json").write_text(json.dumps({"format_version": shards.FORMAT_VERSION + 1}))
    assert extract(small) == 1
    assert "newer" in capsys.readouterr().err


def test_a_full_disk_stops_the_job_and_loses_nothing(small, tmp_path, monkeypatch, capsys):
    run("extract", config="phonetic", data_manifest=small, out=tmp_path / "expected")
    writes, write = [], Path.write_bytes

    def write_until_full(path, content):
        writes.append(path)
        write(path, content[: 10 if len(writes) > 4 else None])
        if len(writes) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "_SHARD_BYTES", 1)
        patch.setattr(Path, "write_bytes", write_until_full)
        assert extract(small) == 1
    assert "No space left" in capsys.readouterr().err
    assert len(accent_torch.open_store(tmp_path / "store")) == 1
    assert extract(small) == 0
    assert_same_store(tmp_path / "store", tmp_path / "expected")


KILLED = """
import os, random, signal, sys, threading
import accent_torch.cli.extract, accent_torch.training.command_line
from accent_torch.cli.main import main
from accent_torch.store import shards
manifest, store, kills = sys.argv[1:]
write_file, shards._SHARD_BYTES = shards.write_file, 1
line = ["extract", "--config", "phonetic", "--data.batch_mb", "1", "--data.manifest", manifest, "--out", store]

def write_and_be_killed(path, content):
    if path.suffix == ".safetensors":  # within milliseconds, so mostly while this or the next shard is written
        threading.Timer(random.Random(seed).uniform(0, 0.006), os.kill, (os.getpid(), signal.SIGKILL)).start()
    write_file(path, content)

for seed in range(int(kills)):
    if not os.fork():  # which spares the imports
        shards.write_file = write_and_be_killed
        os._exit(main(line))
    print(os.wait()[1] == signal.SIGKILL, len(accent_torch.open_store(store)), flush=True)
if not int(kills):
    sys.exit(main(line))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each job is a fork")
def test_20_kills_lose_nothing_and_two_jobs_at_once_end_with_the_same_store(corpus, tmp_path):
    rows = [row | {"start": start} for start in (0, 0.1, 0.2) for row in records(corpus)]
    manifest = write_records(tmp_path / "m.csv", rows)
    run("extract", config="phonetic", data_manifest=manifest, out=tmp_path / "expected")
    command = [sys.executable, "-c", KILLED, manifest, tmp_path / "store"]
    printed = subprocess.run([*command, "20"], capture_output=True, text=True, check=True).stdout.split()
    stored = list(map(int, printed[1::2]))
    assert (printed[::2], stored) == (["True"] * 20, sorted(stored))
    assert 0 < stored[-1] < len(rows)
    jobs = [subprocess.Popen([*command, "0"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert_same_store(tmp_path / "store", tmp_path / "expected")


@pytest.mark.parametrize("make", [SegmentFeatures, MouthFeatures])
def test_running_out_of_memory_shrinks_the_batch(corpus, make, monkeypatch):
    rows, frontend, room = read_manifest(corpus)[:5], make(), 1
    expected, forward = features(frontend, rows, batch_mb=1000), frontend.forward

    def limited(batch, states, columns):
        if len(batch.pieces) > room:
            raise torch.OutOfMemoryError
        return forward(batch, states, columns)

    monkeypatch.setattr(frontend, "forward", limited)
    for found, wanted in zip(features(frontend, rows, batch_mb=1000), expected, strict=True):
        assert_same(found, wanted)
    room = 0
    assert {result.reason for result in features(frontend, rows)} == {"out of memory"}


def test_a_named_pipe_is_refused_without_waiting_on_it(corpus, tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    assert (
        features(SegmentFeatures(), [read_manifest(corpus)[0]._replace(path=str(tmp_path / "a.wav"))])[0].reason
        == "not a file"
    )
