"""Corpora as `datasets`, `webdataset` and `lhotse` write them, and NeMo's manifests as its manual gives them."""

import gzip
import io
import json
import os
import pickle
import random
import tarfile
from pathlib import Path

import braceexpand
import datasets
import lhotse
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset
from support import features, read_csv, records, run, sound_of, write_records

import accent_torch
from accent_torch.data import arrow, locations
from accent_torch.data.inputs import rows_from
from accent_torch.data.manifest import read_manifest
from accent_torch.data.sources import InShard, TarMember
from accent_torch.errors import InputError, ItemError
from accent_torch.extraction.resources import Corpus, Resources
from accent_torch.extraction.workspace import Workspace
from accent_torch.formats import files
from accent_torch.frontends import MouthFeatures, SpeechFrames
from accent_torch.media.audio import AudioSpan

RATE = 16_000


def noise(seed, *channels, seconds=1):
    return (np.random.default_rng(seed).normal(size=(RATE * seconds, *channels)) * 2000).astype(np.int16)


def flac(samples):
    soundfile.write(file := io.BytesIO(), samples, RATE, format="FLAC")
    return file.getvalue()


def heard(row):
    return AudioSpan(row, RATE).cut(0, 1 << 30)


def write_parquet(path, rows, classes=(), **options):
    table = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio())
    table = table.cast_column("label", datasets.ClassLabel(names=list(classes))) if classes else table
    path.parent.mkdir(exist_ok=True)
    table.to_parquet(path, **options)
    return path


def write_tar(path, samples):
    with webdataset.TarWriter(str(path)) as shard:
        for sample in samples:
            shard.write(sample)
    return path


def write_lines(path, objects):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(own) + "\n" for own in objects)
    return path


@pytest.fixture
def any_sound(monkeypatch):
    """Noise stands in for speech."""
    monkeypatch.setattr(SpeechFrames, "check", lambda *_: None)


@pytest.fixture(scope="module")
def forms(unseen, tmp_path_factory):
    """The same four recordings in every format."""
    folder, rows = tmp_path_factory.mktemp("forms"), records(unseen)
    text = [{name: row[name] for name in ("speaker", "label", "alignment")} for row in rows]
    paths = [folder / f"{n}.flac" for n in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        soundfile.write(path, sound_of(row), RATE)
    pairs, classes = list(zip(paths, text, strict=True)), sorted({row["label"] for row in rows})

    found = {"csv": write_records(folder / "m.csv", [{"path": path.name} | own for path, own in pairs])}
    write_records(folder / "metadata.csv", [{"file_name": path.name} | own for path, own in pairs])
    cells = [
        own | {"audio": {"bytes": path.read_bytes(), "path": path.name}, "label": classes.index(own["label"])}
        for path, own in pairs
    ]
    samples = [{"__key__": path.stem, "flac": path.read_bytes(), "json": own} for path, own in pairs]
    for n in range(2):
        write_parquet(folder / f"hub/train-0000{n}-of-00002.parquet", cells[2 * n : 2 * n + 2], classes)
        write_tar(folder / f"shard-0{n}.tar", samples[2 * n : 2 * n + 2])
    found |= {"folder": folder, "parquet": folder / "hub", "tar": folder / "shard-{00..01}.tar"}
    found["tar.gz"] = write_tar(folder / "all.tar.gz", samples)
    lengths = [int(soundfile.info(path).duration * 100 - 0.1) / 100 for path in paths]  # rounded down
    found["nemo"] = write_lines(
        folder / "nemo.json",
        (
            {"audio_filepath": str(p), "duration": s, "text": ""} | own
            for (p, own), s in zip(pairs, lengths, strict=True)
        ),
    )
    recordings = lhotse.RecordingSet.from_recordings(map(lhotse.Recording.from_file, paths))
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(r.id, r.id, 0, r.duration, speaker=own["speaker"], custom=own)
        for r, own in zip(recordings, text, strict=True)
    )
    recordings.to_file(folder / "a_recordings_all.jsonl.gz")
    supervisions.to_file(folder / "a_supervisions_all.jsonl.gz")
    lhotse.CutSet.from_manifests(recordings, supervisions).to_file(folder / "cuts.jsonl.gz")
    return found | {"supervisions": folder / "a_supervisions_all.jsonl.gz", "cuts": folder / "cuts.jsonl.gz"}


def test_every_format_and_memory_give_the_same_predictions(forms, phonetic_model):
    model, listed = accent_torch.load(phonetic_model, "cpu"), records(forms["csv"])
    dataset = datasets.Dataset(pq.read_table(forms["parquet"]))
    arrays = [row | {"array": soundfile.read(row["path"])[0], "sampling_rate": RATE, "path": None} for row in listed]
    inputs = [*(Corpus(manifest=str(own)).read() for own in forms.values())]
    inputs += map(rows_from, [dataset, arrays, pd.DataFrame(listed)])
    expected = model.predict(inputs[0], num_workers=1)
    assert [p.predicted for p in expected] == [row["label"] for row in listed]
    for name, rows in zip([*forms, "dataset", "arrays", "frame"], inputs, strict=True):
        assert [(row.speaker, row.label) for row in rows] == [(row["speaker"], row["label"]) for row in listed], name
        assert [Path(row.id).name.partition("-")[0] for row in rows] == list("0123"), name
        # Each has a store of its own, so each is decoded.
        assert [p.probabilities for p in model.predict(rows, num_workers=1)] == [p.probabilities for p in expected], (
            name
        )


def test_the_commands_take_shards_and_own_names(corpus, store, tmp_path, caplog):
    rows = records(corpus)
    raw = {label: f"{label.upper()} English,Slight" for label in {row["label"] for row in rows}}
    cells = [
        {"audio": {"bytes": Path(row["path"]).read_bytes()}, "alignment": row["alignment"], "who": row["speaker"]}
        | {"accents": raw[row["label"]]}
        for row in rows
    ]
    cells += [cells[0] | {"accents": accents} for accents in ("Scots", "Scots", "Martian", "")]
    table = [{"accent": f"slight|{label} english", "label": label} for label in raw] + [
        {"accent": "scots", "label": "s"}
    ]
    options = {
        "data_manifest": write_parquet(tmp_path / "a.parquet", cells),
        "data_columns": "{speaker: who, label: accents}",
        "data_labels": write_records(tmp_path / "labels.csv", table),
        "data_min_speakers": 2,
    }
    assert run("check", **options) == 0
    assert caplog.messages == [
        f"Left out 4 of {len(cells)} rows:\n"
        '  1 x a label that --data.labels does not map: "Martian" (1)\n'
        "  1 x no label\n"
        '  2 x a class with fewer than 2 speakers: "s" (2)'
    ]
    for name, given in (("out", options), ("csv", {"data_manifest": corpus})):
        assert run("evaluate", config="phonetic", data_store=store, out=tmp_path / name, folds=2, **given) == 0
    found, expected = (
        [[*row.values()][2:] for row in read_csv(tmp_path / n / "predictions.csv")] for n in ("out", "csv")
    )
    assert found == expected
    assert (tmp_path / "out/report.html").exists()


def test_labels_from_a_file_and_options_as_they_are_typed(forms, phonetic_model, tmp_path):
    first, second = sorted({row["label"] for row in records(forms["csv"])})
    (tmp_path / "map.yaml").write_text(f"{first}: no\n{second}: null\n")
    (tmp_path / "map.json").write_text(json.dumps({first: "no"}, indent=1))
    for labels in (tmp_path / "map.yaml", tmp_path / "map.json", {first: "no"}):
        assert [row.label for row in Corpus(manifest=forms["tar"], labels=labels).read()] == ["no"] * 2
    with pytest.raises(InputError, match='"uk" needs one class'):
        Corpus(manifest=forms["tar"], labels={"uk": [first]}).read()
    line = ["--data.columns.speaker", "null", "--data.columns.gender=speaker", "--data.labels", tmp_path / "map.yaml"]
    assert run("predict", *line, ckpt_path=phonetic_model, data_manifest=forms["tar"], out=tmp_path / "p.csv") == 0
    assert [row["predicted"] for row in read_csv(tmp_path / "p.csv")] == [first] * 2


def test_listen_and_explain_open_shards(forms, phonetic_model, tmp_path):
    sounds = []
    for name in ("csv", "tar.gz", "parquet"):
        assert run("listen", data_manifest=forms[name], out=tmp_path / name, segments=2, seconds=1) == 0
        sounds.append({file.read_bytes() for file in (tmp_path / name).glob("audio/*")})
    assert len(sounds[0]) == 2 and sounds[0] == sounds[1] == sounds[2]
    assert run("explain", ckpt_path=phonetic_model, data_manifest=forms["tar"], id=1, out=tmp_path / "why") == 0
    assert (tmp_path / "why/1.explanation.TextGrid").exists()


def test_video_in_a_shard_gives_the_features_of_its_file(unseen, tmp_path):
    row = records(unseen)[0]
    sample = {"__key__": "a", "mp4": Path(row["path"]).read_bytes(), "json": {"landmarks": row["landmarks"]}}
    inputs = [row, write_tar(tmp_path / "a.tar", [sample]), row | {"bytes": sample["mp4"]}]
    file, *others = (features(MouthFeatures(), rows_from(own), ["dct"])[0]["dct"] for own in inputs)
    assert all(np.array_equal(file, other) for other in others)


@pytest.mark.parametrize("kind", ["parquet", "tar"])
@pytest.mark.usefixtures("any_sound")
def test_shards_are_read_once_in_any_order_and_not_at_all_to_resume(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("accent_torch.store.digests._SETTLED_NS", 0)
    sounds, path = [flac(noise(n)) for n in range(24)], tmp_path / f"a.{kind}"
    if kind == "tar":
        write_tar(path, [{"__key__": str(n), "flac": own} for n, own in enumerate(sounds)])
    else:
        write_parquet(path, [{"audio": {"bytes": own}} for own in sounds], batch_size=8)
    owner, name, parts = (TarMember, "fetch", 24) if kind == "tar" else (arrow._RowGroup, "_read", 3)
    reads, read = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self: reads.append(1) or read(self))

    def keys(rows, **rank):
        return Workspace(tmp_path / "store", Resources(1), **rank).extract(SpeechFrames(), rows).results

    rows = random.Random(0).sample(read_manifest(path), 24)
    assert not reads
    first = keys(rows)
    assert len(set(first)) == 24 and len(reads) == parts
    assert keys(rows) == first and len(reads) == parts
    assert keys(rows, rank=1, ranks=2, gather=lambda own: [{}, own])[1::2] == first[1::2]
    assert keys(rows_from([sounds[int(row.id)] for row in rows])) == first
    os.utime(path, (0, 0))
    with pytest.raises(ItemError, match="has changed since"):
        heard(rows[0])


def test_parquet_cells_of_every_kind(tmp_path):
    (tmp_path / "b.flac").write_bytes(flac(noise(1)))
    audio = [{"bytes": flac(noise(0)), "path": "a.flac"}, {"bytes": None, "path": "b.flac"}, None]
    cells = [{"audio": own, "label": n - 1, "sentence": "hi", "path": "/old"} for n, own in enumerate(audio)]
    cells[2]["path"] = None
    rows = read_manifest(write_parquet(tmp_path / "a.parquet", cells, ["uk", "us"], batch_size=9))
    assert [(row.id, row.label, row.transcript) for row in rows] == [
        ("a", "", "hi"),
        ("b", "uk", "hi"),
        ("2", "us", "hi"),
    ]
    assert isinstance(rows[0].source, InShard) and rows[1].source is None
    with pytest.raises(ItemError, match="the cell is empty"):
        heard(rows[2])
    waves = [{"array": noise(n).tolist(), "sampling_rate": RATE} for n in range(2)]
    tables = [
        {"audio": waves},
        {"wav": [flac(noise(n)) for n in range(2)]},
        {"array": [own["array"] for own in waves], "sampling_rate": [RATE] * 2},
    ]
    found = [rows[:2]]
    for n, table in enumerate(tables):
        pq.write_table(pa.table(table), path := tmp_path / f"{n}.parquet", write_statistics=n != 1)
        found.append(read_manifest(path, {"path": "wav"} if n == 1 else None))
    for own in found:
        np.testing.assert_array_equal([heard(row) for row in own], np.array([noise(0), noise(1)]) / 32768)
    with pytest.raises(InputError, match="which column holds the recordings"):
        read_manifest(tmp_path / "1.parquet")
    with pytest.raises(InputError, match=r'no column "acent".*It has audio, label, sentence'):
        read_manifest(tmp_path / "a.parquet", {"label": "acent"})
    with pytest.raises(InputError, match='"accent" is not a manifest column'):
        read_manifest(tmp_path / "a.parquet", {"accent": "label"})


def test_folders_give_their_splits(tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / "folder" / split).mkdir(parents=True)
        (folder / "a.flac").write_bytes(flac(noise(len(split))))
        write_lines(folder / "metadata.jsonl", [{"file_name": "a.flac", "path": "/old", "transcription": split}])
        write_parquet(tmp_path / f"data/{split}-00000.parquet", [{"audio": {"bytes": b"x"}}])
    rows = rows_from(tmp_path / "folder")
    assert [(row.split, row.transcript) for row in rows] == [("test", "test"), ("train", "train")]
    np.testing.assert_array_equal(heard(rows[1]), noise(5) / 32768)
    assert [row.split for row in rows_from(tmp_path / "data")] == ["test", "train"]
    assert [row.split for row in read_manifest(tmp_path / "data", {"split": None})] == ["", ""]
    assert [row.split for row in read_manifest(tmp_path / "data/train*")] == [""]
    assert [row.manifest for row in rows_from(sorted(folder.iterdir()))] == ["", ""]  # as from a shell's *


def test_common_voices_own_table(tmp_path):
    (tmp_path / "clips").mkdir()
    lines = [
        "client_id\tpath\tsentence\tup_votes\taccents",
        'c\ta.mp3\t"Hi, he said\t2\tUS,Midwest',
        "d\tb.mp3\tNo\t2\t",
    ]
    (tmp_path / "validated.tsv").write_text("\n".join(lines))
    (row,) = Corpus(
        manifest=str(tmp_path / "validated.tsv"), columns={"label": "accents"}, labels={"midwest|us": 1}
    ).read()
    assert (row.media, row.speaker, row.label, row.transcript) == (tmp_path / "clips/a.mp3", "c", "1", '"Hi, he said')


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_tar_samples_are_those_of_webdataset_and_nothing_is_unpickled(tmp_path, caplog):
    trap = pickle.dumps(Trap(tmp_path / "ran"))
    samples = [
        {"__key__": f"v1.2/{'long' * 30}{n}", "mic.FLAC": flac(noise(n)), "cls": n, "txt": "é\n", "meta.pkl": b""}
        | {"json": {"who": {"Name": f"s{n}"}}}
        for n in range(3)
    ]
    path = write_tar(tmp_path / "a.tar", samples)
    with tarfile.open(path, "a") as archive:
        for name in (f"{samples[-1]['__key__']}.pyd", "README.txt"):
            (member := tarfile.TarInfo(name)).size = len(trap)
            archive.addfile(member, io.BytesIO(trap))
    with pytest.raises(InputError, match=r"README\.txt: not UTF-8"):
        read_manifest(path)
    rows = read_manifest(path, {"speaker": "who.name", "transcript": None})
    with path.open("rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        *theirs, _ = webdataset.tariterators.group_by_keys(members)
    assert [(r.source.read(), r.label) for r in rows] == [(own["mic.flac"], own["cls"].decode()) for own in theirs]
    assert [row.speaker for row in rows] == ["s0", "s1", "s2"] and not (tmp_path / "ran").exists()
    assert "left out 1 of 4 samples without audio or video (first: README, with txt)" in caplog.text
    assert read_manifest(write_tar(path, samples))[0].transcript == "é"
    with pytest.raises(InputError, match=r"several recordings.*flac or wav"):
        read_manifest(write_tar(path, [{"__key__": "a", "flac": b"1", "wav": b"2"}]))
    assert read_manifest(path, {"path": "wav"})[0].source.read() == b"2"


@pytest.mark.parametrize("pattern", ["a{0..10}", "a{008..011}b{x,y}", "{3..1}{,z}", "a{b}", "{09..100}"])
def test_braces_expand_as_in_webdataset(pattern):
    assert list(locations._unbraced(pattern)) == list(braceexpand.braceexpand(pattern))


def test_what_cannot_be_read_whole_is_refused(forms, tmp_path, monkeypatch):
    whole = (forms["folder"] / "shard-00.tar").read_bytes()
    second = tarfile.open(fileobj=io.BytesIO(whole)).getmembers()[2].offset  # noqa: SIM115
    damaged = [whole[:5000], whole[:second], whole[:second] + b"x" + whole[second + 1 :], whole + whole]
    for content in damaged:
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            read_manifest(tmp_path / "a.tar")
    (tmp_path / "empty").mkdir()
    for location, message in [
        (forms["folder"] / "shard-0{0..99999999999}.tar", "shard-02.tar: No such file"),
        (tmp_path / "*.parquet", "no file matches"),
        (tmp_path / "empty", "no metadata.csv"),
        (f"pipe:touch {tmp_path}/ran", "no command is run"),
    ]:
        with pytest.raises(InputError, match=message):
            read_manifest(Path(location))
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1500)
    with pytest.raises(InputError, match="larger than the limit"):
        read_manifest(forms["cuts"])
    monkeypatch.setattr("accent_torch.data.manifest.MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read_manifest(forms["parquet"])


@pytest.mark.parametrize("name", ["hub/train-00000-of-00002.parquet", "shard-00.tar", "all.tar.gz", "cuts.jsonl.gz"])
def test_a_damaged_corpus_gives_rows_or_a_named_cause(name, forms, tmp_path):
    whole, draw, refused = (forms["folder"] / name).read_bytes(), random.Random(0), 0
    whole = gzip.decompress(whole) if "cuts" in name else whole
    # Some damage to the statistics in a Parquet footer aborts pyarrow, with no exception to catch.
    reach = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little") if "parquet" in name else len(whole)
    for trial in range(int(os.environ.get("ACCENT_TORCH_EXAMPLES", 60))):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):  # often near the ends, where the headers are
            at = draw.choice([draw.randrange(reach), draw.randrange(-1000, 1000) % reach])
            content[at] = draw.choice(b'\0\xff9"[x')
        (path := tmp_path / f"{trial}-{Path(name).name}").write_bytes(content)
        try:
            [row.source.read() for row in read_manifest(path) if row.source]
        except (InputError, ItemError):
            refused += 1
    assert refused


def test_nemo_spans(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "a.flac").write_bytes(flac(samples := noise(0, seconds=8)))
    spans = [{"offset": 6.25, "duration": 1.125}, {"offset": 2, "duration": 0}, {"duration": 2.0}, {"duration": 7.99}]
    lines = [{"audio_filepath": "a.flac", "text": "hi", "speaker_id": 7} | span for span in spans]
    rows = read_manifest(write_lines(tmp_path / "lists/a.json.gz", lines))
    for row, expected in zip(
        rows, [samples[100_000:118_000], samples[32_000:], samples[:32_000], samples], strict=True
    ):
        assert (row.speaker, row.transcript) == ("7", "hi")
        np.testing.assert_array_equal(heard(row), expected / 32768)
    with pytest.raises(InputError, match='line 2: "offset" and "duration"'):
        read_manifest(write_lines(tmp_path / "b.json", [lines[0], lines[0] | {"offset": -1}]))


@pytest.fixture
def call(tmp_path):
    """Three channels in two files, and a supervision on each."""
    sources = []
    for n, channels in enumerate([[0], [1, 2]]):
        (path := tmp_path / f"{n}.flac").write_bytes(flac(noise(n, len(channels), seconds=4)))
        sources.append(lhotse.AudioSource("file", channels, str(path)))
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording("call", sources, RATE, 4 * RATE, 4.0)])
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"u{n}", "call", 0.5 + n, 0.75, n, "hi", "en", f"s{n}", "f", {"accent": f"a{n}"})
        for n in range(3)
    )
    return recordings, supervisions, lhotse.CutSet.from_manifests(recordings, supervisions)


def test_lhotses_rows_hold_the_samples_that_it_loads(call, tmp_path):
    recordings, supervisions, whole = call
    trimmed = whole.trim_to_supervisions(keep_overlapping=False).to_eager()
    recordings.to_file(tmp_path / "recordings.jsonl.gz")
    supervisions.to_file(tmp_path / "supervisions.json")
    whole.to_file(tmp_path / "whole.jsonl")
    trimmed.to_file(tmp_path / "trimmed.json")
    for name in ("recordings.jsonl.gz", "supervisions.json", "[rs]*.json*", ".", "whole.jsonl", "trimmed.json"):
        rows = read_manifest(tmp_path / name, {"label": "accent"})
        assert [(r.speaker, r.label, r.gender, r.transcript) for r in rows] == [
            (f"s{n}", f"a{n}", "f", "hi") for n in range(3)
        ]
        np.testing.assert_array_equal([heard(row) for row in rows], [cut.load_audio()[0] for cut in trimmed])
    part = trimmed[2].truncate(offset=0.25, duration=0.25)
    lhotse.CutSet.from_cuts([part]).to_file(tmp_path / "part.jsonl")
    (row,) = read_manifest(tmp_path / "part.jsonl", {"label": "custom.accent"})
    np.testing.assert_array_equal(heard(row), part.load_audio()[0])
    assert (row.id, row.label, row.transcript) == (part.id, "a2", "")  # its text is that of more than it holds


@pytest.mark.usefixtures("any_sound")
def test_lhotses_commands_urls_and_augmentations_fail_their_rows(call, tmp_path, capsys):
    cut = call[2].trim_to_supervisions(keep_overlapping=False).to_eager()[0]
    cuts = [own.to_dict() for own in (cut.resample(8000), cut.perturb_speed(1.1), cut.pad(2), cut, cut)]
    cuts[3]["recording"]["sources"][0] |= {"type": "command", "source": f"touch {tmp_path}/ran"}
    cuts[4]["recording"]["sources"][0] |= {"type": "url", "source": (tmp_path / "0.flac").as_uri()}
    path = write_lines(tmp_path / "cuts.jsonl", [own | {"id": n} for n, own in enumerate(cuts)])
    rows = read_manifest(path)
    assert [getattr(found, "reason", "ok") for found in features(SpeechFrames(), rows, num_workers=1)] == [
        *("ok", "an augmented recording", "a mixed or padded cut"),
        *("a shell command, which is never run", "a URL, which is never opened"),
    ]
    assert {row.speaker for row in rows} == {"s0"}
    assert run("check", path) == 1 and "line 4: 3: a shell command" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()
