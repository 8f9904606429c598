import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accent_torch.data import manifest
from accent_torch.data.manifest import read_manifest, rows_from_paths
from accent_torch.errors import InputError
from accent_torch.formats import files

CLEAN = "path,speaker,label,start,end\nclips/a.wav,007,NA,1.5,2\nclips/b.wav,é,x,,\n"


def read(tmp_path, content):
    (tmp_path / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,speaker", "Path,SPEAKER"),
        CLEAN.replace(",", " ,\xa0"),
        CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "My corpus, 2026\n\n" + CLEAN,
        CLEAN + CLEAN.partition("\n")[0],
        CLEAN.replace("/", "\\"),
        CLEAN.replace("x,,", "x"),
        CLEAN.replace("1.5", "0:00:01.5").replace("é", "e\u0301"),
        '{"path": "clips/a.wav", "speaker": "007", "label": "NA", "start": 1.5, "end": 2}\n\n'
        '{"Path": "clips/b.wav", "speaker": "é", "label": "x", "start": null, "other": [1]}',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert [(r.id, r.locate(r.path), r.speaker, r.label, r.start, r.end) for r in read(tmp_path, content)] == [
        ("clips/a_1.5-2", tmp_path / "clips/a.wav", "007", "NA", 1.5, 2),
        ("clips/b", tmp_path / "clips/b.wav", "é", "x", 0, None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", 'line 1: no header names a "path"'),
        ("file,label\na,b", 'line 1: no header names a "path"'),
        ("path\n", "no rows"),
        ("path,Path\na,b", 'line 1: two columns are called "path"'),
        ("path,label\na,b\n,c", 'line 3: the "path" cell is empty'),
        ("path,start\na,soon", 'line 2: "start" is "soon"'),
        ("path,start\na,-1", 'line 2: "start" is "-1"'),
        ("path,start,end\na,2,1", 'line 2: "end" .* is not after'),
        ("path,split\na,maybe", 'line 2: the split "maybe"'),
        ("id,path\nx,a\nx,b", 'line 3: the id "x" is also on line 2'),
        ("path,transcript\na,one, two", "line 2: 3 cells"),
        ('path,transcript\na,"one\nb,two\n', "line 2: a quotation mark is not closed"),
        ('path,transcript\na,"one\nb,two"\n', "line 2: a quotation mark is not closed"),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
        ('{"path": "a"}\n{"path": ', "line 2: not a JSON object"),
    ],
)
def test_errors_name_the_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"m\.csv.*{message}"):
        read(tmp_path, content)


def test_a_line_break_in_a_cell_is_kept_and_counted(tmp_path):
    rows = read(tmp_path, 'path,transcript\na,"one\ntwo"\nb,three')
    assert [(row.line, row.transcript) for row in rows] == [(2, "one\ntwo"), (4, "three")]


@pytest.mark.parametrize("cell", ["1200.5", "1200,5", "1,200.5", "1.200,5", "1\xa0200,5", "20:00.5"])
def test_ways_to_write_a_time(tmp_path, cell):
    assert read(tmp_path, f"path;end\na;{cell}")[0].end == 1200.5


def test_default_ids_never_collide(tmp_path):
    assert [row.id for row in read(tmp_path, "path,id\na.wav,\na.mp3,\nb.wav,a_2")] == ["a", "a_3", "a_2"]


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="limit of 1 rows"):
        read(tmp_path, CLEAN)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 2 GiB"):
        read_manifest(tmp_path / "huge.csv")


@given(st.text("=+-@'\",;a é", min_size=1).filter(lambda text: text == text.strip()))
def test_written_text_is_no_formula_and_reads_back(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("csv") / "m.csv"
    files.write_csv(path, ["path", "label"], [["a.wav", text]])
    assert list(csv.reader(path.read_text(encoding="utf-8").splitlines()))[1][1][0] not in "=+-@"
    assert read_manifest(path)[0].label == text


def test_folders_give_recordings_with_the_files_beside_them(tmp_path):
    for name in ("a.WAV", "a.TextGrid", "._a.wav", "notes.txt"):
        (tmp_path / name).touch()
    assert [(r.path, r.alignment) for r in rows_from_paths([tmp_path])] == [
        (f"{tmp_path}/a.WAV", f"{tmp_path}/a.TextGrid")
    ]
