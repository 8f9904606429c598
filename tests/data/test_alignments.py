import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call

from accent_torch.errors import InputError
from accent_torch.formats.alignments import as_phones, read_intervals
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.formats.textgrids import write_textgrid
from accent_torch.phonetics import phones

EXPECTED = [(0, 0.25, ""), (0.25, 0.5, "S"), (0.5, 1, "IY")]


def phones_of(path, **options):
    return [(round(a, 6), round(b, 6), symbol) for a, b, symbol in as_phones(path, read_intervals(path, **options))]


@pytest.mark.parametrize("form", ["TEXT", "SHORT_TEXT"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_textgrids_written_by_praat(tmp_path, form, encoding):
    grid, path = parselmouth.TextGrid(0, 1, ["phoneme", "words", "phones"], ["phoneme"]), tmp_path / "a.TextGrid"
    call(grid, "Insert point", 1, 0.5, "x")
    call(grid, "Set interval text", 2, 1, 'say "see"! 12\nxmin = 3')
    for number, (start, label) in enumerate([(0.25, "s"), (0.5, "ˈiː")], 2):
        call(grid, "Insert boundary", 3, start)
        call(grid, "Set interval text", 3, number, label)
    grid.save(str(path), form)
    path.write_text(path.read_text("utf-16"), encoding, newline="\r\n")
    assert phones_of(path) == [(0, 0.25, ""), (0.25, 0.5, "s"), (0.5, 1, "iː")]


def test_an_ambiguous_tier_is_chosen_by_speaker_or_name_or_listed(tmp_path):
    path = tmp_path / "a.TextGrid"
    write_textgrid(path, {"Ann - phones": EXPECTED[1:], "Bo - phones": [(0, 1, "AA")], "Bo - words": []}, 1)
    assert phones_of(path, speaker="ann") == EXPECTED
    assert phones_of(path, tier="Bo - phones") == [(0, 1, "AA")]
    with pytest.raises(InputError, match='"Ann - phones", "Bo - phones", "Bo - words"'):
        phones_of(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.phn", "0 4000 h#\n4000 8000 s\n8000 16000 iy\n"),
        ("a.lab", "0 2500000 sil\n 2500000 5000000 sil-s+iy -3.5\n5000000 10000000 s-iy\n"),
        ("a.lab", "0 2500000 x^x-sil+s=iy@x\n2500000 5000000 x^sil-s+iy=x@1\n5000000 10000000 sil^s-iy+x=x@2\n"),
        ("a.txt", "0,0\t0,25\t\n0,25\t0,5\tS\n0,5\t1\tIY1\n"),
        ("a.lab", "signal a\nnfields 1\n#\n 0.25 122 SIL\n 0.5 122 s; *\n 1.0 122 iy\n"),
        ("all.ctm", ";; note\nb 1 0 9 AA\na 1 0 0.25 SIL\na 1 0.25 0.25 S_B 0.9\na 1 0.5 0.5 IY1_E\n"),
        (
            "all.mlf",
            '#!MLF!#\n"*/b.rec"\n0 5 aa\n.\n"*/a.rec"\n0 2500000 sil\n2500000 5000000 s\n5000000 10000000 iy\n.\n',
        ),
    ],
)
def test_each_format_in_its_own_units(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert phones_of(tmp_path / name, names=["a"]) == EXPECTED


def test_timit_closures_join_their_releases(tmp_path):
    (tmp_path / "a.phn").write_text("0 1600 tcl\n1600 3200 t\n3200 4800 ax-h\n4800 6400 kcl\n6400 8000 s\n")
    assert phones_of(tmp_path / "a.phn") == [(0, 0.2, "T"), (0.2, 0.3, "AX"), (0.3, 0.4, "K"), (0.4, 0.5, "S")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sil\naa\n", "line 1: .* has no times"),
        ("0 5 aa\n9 7 iy\n", "line 2: the times are negative or run backwards"),
        ("0.0 0.5 aa\n0.2 0.7 iy\n", "overlap"),
        ("0 5 hello\n5 9 world\n", '"hello", "world" are not .* phones'),
        (
            'File type = "ooTextFile"\n"TextGrid"\n0\n1\n<exists>\n1\n"IntervalTier"\n"phones"\n0\n',
            "line 9: .*cut short",
        ),
    ],
)
def test_bad_alignments_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.lab").write_text(text)
    with pytest.raises(InputError, match=message):
        phones_of(tmp_path / "a.lab")


def test_one_sound_has_the_same_attributes_in_every_notation():
    arpabet = phones.normalise(["CH", "IY1", "Z", "sp", "TH", "NG", "AW0"])
    ipa = phones.normalise(["t͡ʃ", "ˈi", "z", "", "θ", "ŋ", "aʊ"])
    assert phones.normalise(["t_S", '"i', "z", "<p:>", "T", "N", "aU"]) == ipa
    np.testing.assert_array_equal(phones.contexts(arpabet), phones.contexts(ipa))
    named = {name for name, on in zip(phones.CONTEXTS, phones.contexts(ipa)[1], strict=True) if on}
    assert named == {"after affricate", "after postalveolar", "before fricative", "before alveolar", "before voiced"}
    assert [phones.decode(phones.encode(symbol)) for symbol in ipa] == ipa


def test_openface_with_missing_and_failed_rows(tmp_path):
    header = ", ".join(["frame", "timestamp", "success", *(f"{axis}_{n}" for axis in "xy" for n in range(68))])
    rows = [f"{n}, 0, {ok}, " + ", ".join([str(n)] * 68 + ["9"] * 68) for n, ok in ((1, 1), (2, 0), (4, 1))]
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    marks = read_landmarks(tmp_path / "a.csv")
    np.testing.assert_array_equal([marks.at(n, 0)[0] for n in range(4)], [[1, 9], [np.nan] * 2, [np.nan] * 2, [4, 9]])


def test_a_folder_of_pts_files_with_one_missing(tmp_path):
    for n in (1, 3):
        (tmp_path / f"frame{n:04}.pts").write_text("version: 1\nn_points: 68\n{\n" + f"{n} 10\n" * 68 + "}\n")
    np.testing.assert_array_equal(
        [read_landmarks(tmp_path).at(n, 0)[0] for n in range(3)], [[0, 9], [np.nan] * 2, [2, 9]]
    )
