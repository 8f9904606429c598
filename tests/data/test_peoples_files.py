"""The field's ordinary files, as its tools write them."""

import json
import ntpath
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from support import (
    features,
    predicted,
    read_csv,
    read_pictures,
    records,
    run,
    sound_of,
    write_audio,
    write_encoder,
    write_records,
    write_video,
    write_whisper,
)

from accent_torch.data import corpora
from accent_torch.data.manifest import Row
from accent_torch.errors import ItemError
from accent_torch.formats.alignments import Interval, read_intervals
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.formats.lexicons import read_lexicon
from accent_torch.formats.textgrids import write_textgrid
from accent_torch.frontends import MouthFeatures
from accent_torch.media.audio import read_audio
from accent_torch.media.video import read_frames
from accent_torch.networks.pretrained import ModelFiles
from accent_torch.networks.whisper import Whisper
from accent_torch.phonetics.lexicon import Lexicon


def chances(found):
    return [float(row["p_synthetic-wide"] or "nan") for row in found]


def assert_alike(found):
    assert [row["status"] for row in found] == ["ok"] * len(found)
    assert chances(found) == pytest.approx(chances(found)[:1] * len(found), abs=2e-3)


def listed(kind, source, *options):
    out = Path(tempfile.mkdtemp(dir=source.parent)).with_suffix(".csv")
    assert run("manifest", kind, source, *options, out=out) == 0
    return read_csv(out)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


@pytest.fixture(scope="module")
def row(unseen):
    return records(unseen)[2]


@pytest.fixture(scope="module")
def phones(row):
    return [one for one in read_intervals(Path(row["alignment"])) if one.label]


def test_an_inverted_channel_gives_the_mono_files_answer(row, phonetic_model, tmp_path):
    sound = sound_of(row)
    stereo = np.stack([sound, -sound]) + np.random.default_rng(0).normal(0, 3e-5, (2, len(sound)))
    assert_alike(
        predicted(
            phonetic_model,
            [
                row | {"path": write_audio(tmp_path / f"{n}.wav", own)}
                for n, own in enumerate([sound, stereo, np.stack([sound, 0 * sound])])
            ],
            tmp_path,
        )
    )


def test_a_speaker_on_each_channel(unseen, phonetic_model, tmp_path):
    rows = records(unseen)[::2]
    first, second = map(sound_of, rows)
    call = write_audio(tmp_path / "call.wav", np.stack([np.r_[first, 0 * second], np.r_[0 * first, second]]))
    later = len(first) / 16000
    lines = [
        f"call {side} {a + shift:.3f} {b - a:.3f} {label}\n"
        for row, side, shift in zip(rows, "AB", (0, later), strict=True)
        for a, b, label in read_intervals(Path(row["alignment"]))
        if label
    ]
    write_files(
        tmp_path,
        {
            "call.ctm": "".join(lines),
            "k/wav.scp": "call ../call.wav",
            "k/utt2spk": "u s\nv t",
            "k/segments": "u call 0 -1.0 0\nv call 0 -1 1",
        },
    )
    sides = [own | {"alignment": "call.ctm"} for own in listed("kaldi", tmp_path / "k")]
    found = predicted(
        phonetic_model,
        [
            *sides,
            sides[0] | {"id": "w", "channel": ""},
            rows[0] | {"path": call},
            rows[0] | {"path": call, "channel": 2},
        ],
        tmp_path,
    )
    assert [own["predicted"] for own in found[:2]] == [row["label"] for row in rows]
    assert [('"channel" column' in own["status"], own["status"].partition(":")[0]) for own in found[2:]] == [
        (True, "bad alignment"),
        (True, "unclear channel"),
        (False, "no such channel"),
    ]
    assert predicted(phonetic_model, [rows[0] | {"path": call}], tmp_path, data_channel="mix")[0]["status"] == "ok"


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_the_default_track_is_read(tmp_path, kind):
    def written(default):
        with av.open(str(path := tmp_path / f"{default}.mkv"), "w") as container:
            streams = [
                container.add_stream("pcm_s16le", 8000, layout="mono")
                if kind == "audio"
                else container.add_stream("ffv1", 25, width=32, height=32)
                for _ in "ab"
            ]
            for number, stream in enumerate(streams):
                stream.disposition = (
                    av.stream.Disposition.default if default in (number, "both") else av.stream.Disposition(0)
                )
            for number, stream in enumerate(streams):
                frame = av.VideoFrame.from_ndarray(np.full((32, 32), 255 * number, "u1"), "gray")
                if kind == "audio":
                    frame = av.AudioFrame.from_ndarray(np.full((1, 800), 9000 * number, "i2"), "s16", "mono")
                    frame.sample_rate = 8000
                frame.pts = 0
                container.mux([*stream.encode(frame), *stream.encode(None)])
        return path

    def is_second(path, track=None):
        return (
            next(read_audio(path, 8000, track=track)).any()
            if kind == "audio"
            else next(read_frames(path, 25, 0, None, track=track)).planes[0].max() > 99
        )

    assert [is_second(written(0)), is_second(written(1)), is_second(written(1), 0), is_second(written("both"), 1)] == [
        False,
        True,
        False,
        True,
    ]
    with pytest.raises(ItemError, match='from 0 to 1 in a "track" column'):
        is_second(written("both"))


def test_a_damaged_tail_is_reported_and_the_rest_is_used(row, tmp_path, capsys):
    content = bytearray(write_audio(tmp_path / "a.m4a", np.tile(sound_of(row), 3), codec="aac").read_bytes())
    end = content.index(b"moov") - 4
    content[end - 9000 : end] = b"\xff" * 9000
    (tmp_path / "a.m4a").write_bytes(content)
    (found,) = predicted(
        Path(__file__).parents[1] / "released/6a5ae0d/hmm.ckpt", [{"path": tmp_path / "a.m4a"}], tmp_path
    )
    assert (found["status"], found["predicted"]) == ("ok", row["label"])
    assert "damaged after" in found["note"] and "damaged after" in capsys.readouterr().out


def test_a_face_that_is_upside_down_gives_its_mouth(real_data, tmp_path):
    face = read_pictures(real_data / "grid/s2/bbas2a.mp4")[24:40]
    rows = [Row("", str(write_video(tmp_path / f"{k}.mp4", [np.rot90(p, k) for p in face]))) for k in (0, 2)]
    upright, turned = features(MouthFeatures(25), rows, ["roi"])
    assert np.abs(turned["roi"].astype(float) - upright["roi"]).mean() < 3


def test_one_person_is_followed_across_cuts(real_data, tmp_path):
    own, other = (read_pictures(real_data / f"grid/{name}.mp4") for name in ("s1/bbaf2n", "s2/bbas2a"))
    row = Row("", str(write_video(tmp_path / "a.mp4", [*own[:24], *other[:16], *own[40:56]])))
    for megabytes in (1, 1000):
        (found,) = features(MouthFeatures(25), [row], batch_mb=megabytes)
        frames = set((found["frame_time"] * 25).round().tolist())
        assert not frames & set(range(24, 40)) and len(frames) > 32


def test_the_only_face_is_followed_when_openface_renames_it_and_a_bystander_is_not(tmp_path):
    def face(frame, name, x):
        return {"frame": frame, "face_id": name} | {f"{axis}_{n}": x for axis in "xy" for n in range(68)}

    rows = [face(1, 0, 10), face(2, 1, 11), face(2, 2, 99), face(3, 2, 99), face(4, 2, 99), face(4, 3, 12)]
    found = read_landmarks(write_records(tmp_path / "a.csv", rows))
    assert (found.keys.tolist(), found.points[:, 0, 0].tolist()) == ([0, 1, 3], [10, 11, 12])


def test_l2_arctics_and_mfas_files_give_the_plain_textgrids_answer(row, phones, phonetic_model, tmp_path):
    marked = [
        one._replace(label=f"{one.label},{'err, s' if n % 4 else 'sil,d'}") if n % 3 else one
        for n, one in enumerate(phones)
    ]
    write_textgrid(tmp_path / "l2.TextGrid", {"phones": marked}, phones[-1].end)
    tiers = {"words": [Interval(phones[0].start, phones[-1].end, "word")], "phones": phones}
    (tmp_path / "a.json").write_text(
        json.dumps({"tiers": {name: {"type": "interval", "entries": own} for name, own in tiers.items()}})
    )
    write_records(
        tmp_path / "a.csv",
        [
            {"Speaker": "s", "Label": label, "Begin": a, "End": b, "Type": name}
            for name, own in tiers.items()
            for a, b, label in own
        ],
    )
    assert_alike(
        predicted(
            phonetic_model, [row, *(row | {"alignment": name} for name in ("l2.TextGrid", "a.json", "a.csv"))], tmp_path
        )
    )


def test_a_ctm_keyed_by_segment_counts_from_its_start(row, phones, phonetic_model, tmp_path):
    keys = {Path(row["path"]).stem: 0, "relative": 0.35, "absolute": 0}
    (tmp_path / "a.ctm").write_text(
        "".join(
            f"{key} 1 {a - shift:.3f} {b - a:.3f} {label}\n" for key, shift in keys.items() for a, b, label in phones
        )
    )
    span = {"start": 0.35, "end": phones[-1].end + 0.1, "alignment": "a.ctm"}
    assert_alike(
        predicted(phonetic_model, [row | span | {"id": name} for name in ("whole", "relative", "absolute")], tmp_path)
    )


def test_kaldi_commands_that_only_decode_are_listed_and_never_run(tmp_path, capsys):
    entries = [
        "sox a.mp3 -t wav -r 16k -b 16 -e signed - |",
        "/usr/bin/ffmpeg -v 8 -i 'a.mp3' -f wav -acodec pcm_s16le - |",
        "sph2pipe -f wav -p -c 2 a.mp3 |",
        "sox a.mp3 -t wav - speed 0.9 |",
        "ffmpeg -ss 3 -i a.mp3 -f wav - |",
        f"sox a.mp3 -t wav - | touch {tmp_path}/ran |",
    ]
    write_files(
        tmp_path,
        {
            "a.mp3": "x",
            "data/en/train/wav.scp": "\n".join(f"r{n} {entry}" for n, entry in enumerate(entries)),
            "data/en/train/utt2spk": "",
        },
    )
    assert [(own["path"], own["channel"]) for own in listed("kaldi", tmp_path / "data/en/train")] == [
        ("../../a.mp3", ""),
        ("../../a.mp3", ""),
        ("../../a.mp3", "1"),
    ]
    assert "3 x a shell command" in capsys.readouterr().out and not (tmp_path / "ran").exists()


def test_common_voices_several_accents_and_its_spontaneous_speech(tmp_path, capsys):
    accents = ["US", "US|Midwest", "Midwest,US", "India (India, Nepal)"]
    table = "client_id\tpath\taccents\n" + "".join(f"s{n}\t{n}.mp3\t{accent}\n" for n, accent in enumerate(accents))
    spontaneous = "client_id\taudio_file\ttranscription\taccents\ns\t1.mp3\tHello\tUS\n"
    write_files(
        tmp_path,
        {
            "cv/validated.tsv": table,
            "sps/ss-corpus-en.tsv": spontaneous,
            "map.csv": "accent,label\nUS,us\nUS|Midwest,us\n",
        },
    )
    assert [own["label"] for own in listed("common-voice", tmp_path / "cv")] == accents[::3]
    assert "2 x several accents" in capsys.readouterr().out
    assert [own["label"] for own in listed("common-voice", tmp_path / "cv", "--labels", tmp_path / "map.csv")] == [
        "us"
    ] * 3
    assert listed("common-voice", tmp_path / "sps") == [
        {"path": "sps/audios/1.mp3", "speaker": "s", "label": "US", "transcript": "Hello"}
    ]


@pytest.mark.parametrize(
    ("text", "language", "transcript", "expected"),
    [
        ("akpa\ta kp a\nso\ts o\nodd\tʘ o\n", "ha", "akpa so", "a kp a|s o"),
        ("<COUGH> NSN\nPLEASE P L IY1 Z\n", "en", "please", "P L IY Z"),
        ("please\t1\tP L IY1 Z\ncall 1 K AO1 L\n", "en", "please call", "P L IY Z|K AO L"),
        ("y 1 t\nma m a\n", "pl", "y", "ɨ t"),
        ("l'\tl\neau\to\nqu'\tk\nil\ti l\naujourd'hui\to ʒ i\n", "fr", "L’eau qu'il aujourd'hui", "l|o|k|i l|o ʒ i"),
        ("izmir\ti z m i ɾ\nışık\tɯ ʃ ɯ k\n", "tr", "İzmir IŞIK", "i z m i ɾ|ɯ ʃ ɯ k"),
    ],
)
def test_lexicons_as_mfa_has_them(tmp_path, text, language, transcript, expected):
    write_files(tmp_path, {"a.dict": text})
    lexicon = Lexicon(read_lexicon(tmp_path / "a.dict"), language)
    assert "|".join(" ".join(lexicon.pronunciations(word)[0]) for word in lexicon.words(transcript)) == expected


def test_do_normalize_is_read_as_transformers_reads_it(tmp_path):
    import transformers

    write_encoder(tmp_path, "wav2vec2")
    settings = {"feature_extractor": {"do_normalize": False, "feature_extractor_type": "Wav2Vec2FeatureExtractor"}}
    write_files(tmp_path, {"processor_config.json": json.dumps(settings)})
    assert (
        ModelFiles(str(tmp_path)).settings["standardise"]
        is transformers.AutoFeatureExtractor.from_pretrained(tmp_path).do_normalize
        is False
    )


@pytest.mark.parametrize(
    "generation", [None, {"decoder_start_token_id": 27, "forced_decoder_ids": [[1, None], [2, 29]]}]
)
def test_a_fine_tuned_whisper_with_an_old_generation_config(tmp_path, generation):
    write_whisper(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    special = {"<|en|>": 28, "<|transcribe|>": 29, "<|notimestamps|>": 31}
    write_files(
        tmp_path,
        {"added_tokens.json": json.dumps(special)}
        | ({"generation_config.json": json.dumps(generation)} if generation else {}),
    )
    whisper = Whisper(tmp_path, torch.device("cpu"))
    assert whisper.prompt("en") == [27, 31]
    whisper.config["vocab_size"] = 51_865  # that of the multilingual ones
    assert whisper.prompt("en") == [27, 28, 29, 31]


def test_linked_folders_and_timits_converted_copies_are_listed(tmp_path):
    speaker = "timit/TRAIN/DR1/FCJF0/"
    write_files(
        tmp_path,
        dict.fromkeys(
            [
                "elsewhere/a.wav",
                "corpus/x/ann/b.wav",
                *(speaker + name for name in ("SA1.WAV.wav", "SA1.PHN", "SA2.WAV", "SA2.WAV.wav", "SA2.PHN")),
            ],
            "x",
        ),
    )
    (tmp_path / "corpus/x/bob").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus/x/ann/loop").symlink_to(tmp_path / "corpus")
    assert [own["speaker"] for own in listed("folders", tmp_path / "corpus")] == ["ann", "bob"]
    assert [(Path(own["path"]).name, Path(own["alignment"]).name) for own in listed("timit", tmp_path / "timit")] == [
        ("SA1.WAV.wav", "SA1.PHN"),
        ("SA2.WAV", "SA2.PHN"),
    ]


@pytest.mark.parametrize("line", ["Total,,7", "b.wav,n/a,3", "b.wav,n/a,", "b.wav,NA,3", "b.wav,0,3,phone"])
def test_a_row_that_is_no_signal_is_named(tmp_path, capsys, line):
    write_files(tmp_path, {"m.csv": f"path,start,end,channel\na.wav,NA,NA\n{line}\n"})
    assert run("check", tmp_path / "m.csv") == 1
    assert "m.csv, line 3: " in capsys.readouterr().err


def test_a_corpus_on_another_drive_gets_absolute_paths(tmp_path, monkeypatch):
    write_files(tmp_path, {"corpus/x/ann/a.wav": "x"})
    monkeypatch.setattr(corpora.os.path, "relpath", lambda path, start: ntpath.relpath(f"D:{path}", f"C:{start}"))
    corpora.write_manifest("folders", tmp_path / "corpus", tmp_path / "m.csv")
    monkeypatch.undo()
    assert read_csv(tmp_path / "m.csv")[0]["path"] == str(tmp_path / "corpus/x/ann/a.wav")


@pytest.mark.parametrize("column", ["path", "alignment", "landmarks"])
def test_a_paragraph_in_place_of_a_file_name_fails_its_row_alone(row, tmp_path, capsys, column):
    manifest = write_records(tmp_path / "m.csv", [row, row | {column: "Please call Stella. " * 20}])
    assert run("check", manifest) == 1
    assert "line 3" in capsys.readouterr().out
    recipe = "visual-paper" if column == "landmarks" else "phonetic"
    assert run("extract", config=recipe, data_manifest=manifest, out=tmp_path / "store") == 0
    assert "1 of 2 recordings; 1 failed" in capsys.readouterr().out
