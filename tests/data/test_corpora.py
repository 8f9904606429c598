import shutil

from support import records, run, write_records

from accent_torch.data.manifest import read_manifest


def listed(tmp_path, kind, files, *columns, source="c", **options):
    for name, text in files.items():
        (tmp_path / "c" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "c" / name).write_text(text)
    assert run("manifest", kind, tmp_path / source, out=tmp_path / "m.csv", **options) == 0
    return [
        tuple(getattr(row, name) for name in ("path", "speaker", "label", *columns))
        for row in read_manifest(tmp_path / "m.csv")
    ]


def test_folders(tmp_path):
    files = dict.fromkeys(["north/ann/1.wav", "north/ann/1.TextGrid", "south/bo_2.mp4"], "")
    assert listed(tmp_path, "folders", files, "alignment") == [
        ("c/north/ann/1.wav", "ann", "north", "c/north/ann/1.TextGrid"),
        ("c/south/bo_2.mp4", "", "south", ""),  # a guessed speaker could land on both sides of a split
    ]
    assert run("manifest", "folders", tmp_path / "c", out=tmp_path / "m.csv") == 1  # it exists
    (tmp_path / "m.csv").unlink()
    assert [row[1] for row in listed(tmp_path, "folders", {}, speaker="/([a-z]+)")] == ["ann", "bo"]


def test_common_voice_keeps_quotation_marks(tmp_path):
    table = 'client_id\tpath\tsentence\taccents\na\t1.mp3\t"Hello\tScottish\n'
    table += 'b\t2\tBye" then\tWelsh (north, west)\nc\t3.mp3\tx\t\n'
    assert listed(tmp_path, "common-voice", {"validated.tsv": table}, "transcript") == [
        ("c/clips/1.mp3", "a", "Scottish", '"Hello'),
        ("c/clips/2.mp3", "b", "Welsh (north, west)", 'Bye" then'),
    ]


def test_kaldi_never_runs_a_pipe(tmp_path):
    files = {
        "wav.scp": f"r1 a b.wav\nr2 touch {tmp_path}/ran |\nr3 flac -c -d -s c.flac |\n",
        "segments": "u1 r1 1.5 -1\nu2 r2 0 1\nu3 r3 0 2\n",
        "utt2spk": "u1 s\nu2 s\nu3 t\n",
        "spk2accent": "s x\nt y\n",
    }
    assert listed(tmp_path, "kaldi", files, "id", "start", "end") == [
        ("c/a b.wav", "s", "x", "u1", 1.5, None),
        ("c/c.flac", "t", "y", "u3", 0, 2),
    ]
    assert not (tmp_path / "ran").exists()


def test_timit(tmp_path):
    files = {f"TEST/DR2/FABC0/SA1.{suffix}": "0 99 She had." for suffix in ("WAV", "WAV.wav", "PHN", "TXT")}
    assert listed(tmp_path, "timit", files, "gender", "split", "transcript") == [
        ("c/TEST/DR2/FABC0/SA1.WAV", "fabc0", "dr2", "f", "test", "She had.")
    ]


def test_mobio(tmp_path):
    files = {"x/m103_01_l11_i0_0.mp4": "", "x/f201_02_p01_i0_0.mp4": "", "labels.csv": "Speaker;Label\nM103;native"}
    found = listed(tmp_path, "mobio", files, "gender", labels=tmp_path / "c/labels.csv")
    assert found == [("c/x/m103_01_l11_i0_0.mp4", "m103", "native", "m")]


def test_check_reports_each_kind_of_problem(corpus, tmp_path, capsys):
    assert run("check", data_manifest=corpus) == 0
    rows = records(corpus)
    rows[0]["path"] = "gone.mp4"
    rows[1]["path"] = shutil.copy(rows[2]["path"], tmp_path / "copy.mp4")
    rows[3]["label"] = "Synthetic- round"
    (tmp_path / "ipa.lab").write_text("0.1 0.2 ʃ", encoding="utf-8")
    rows[4]["alignment"] = "ipa.lab"
    assert run("check", write_records(tmp_path / "m.csv", rows)) == 1
    report = capsys.readouterr().out
    for expected in (
        "gone.mp4 is missing",
        "is a duplicate of",
        "only in case or spaces",
        "has one speaker",
        "is in IPA",
    ):
        assert expected in report
