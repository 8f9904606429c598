import pytest
from hypothesis import given
from hypothesis import strategies as st

from accent_torch.errors import InputError
from accent_torch.formats.lexicons import read_lexicon
from accent_torch.phonetics.lexicon import Lexicon


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("Please, call STELLA!", "please call stella"),
        ("“Don’t”—she said…‘go’", "don't she said go"),
        ("a snow-peas dish [laughs] <noise>", "a snow peas dish"),
        ("6 spoons & 21%", "six spoons and twenty one percent"),
        ("the 22nd, in 1984", "the twenty second in nineteen eighty four"),
        ("1905, the 1990s", "nineteen oh five the nineteen nineties"),
        ("$1,200.50 or 3.14", "one thousand two hundred dollars fifty or three point one four"),
        ("agent 007 at 9:00", "agent oh oh seven at nine"),
    ],
)
def test_transcripts_as_people_type_them(typed, words):
    assert " ".join(Lexicon().words(typed)).replace("-", " ") == words


@given(st.text())
def test_any_text_gives_words_without_spaces(text):
    assert all(word.split() == [word] for word in Lexicon().words(text))


def test_variants_possessives_accents_and_unknown_words():
    found = Lexicon().pronunciations
    assert found("either") == [("IY", "DH", "ER"), ("AY", "DH", "ER")]
    assert found("slab's") == [("S", "L", "AE", "B", "Z")]
    assert found("café") == found("cafe") != []
    assert found("xqzzy") == []


def test_a_users_lexicon_adds_to_english_or_replaces_it(tmp_path):
    (tmp_path / "a.dict").write_text(";;; note\nXQZZY  Z IH1\nxqzzy(2) S IY0 # rare\ntomato T AH0 M AA1 T OW0\n")
    english = Lexicon(read_lexicon(tmp_path / "a.dict"))
    assert english.pronunciations("xqzzy") == [("Z", "IH"), ("S", "IY")]
    assert [len(english.pronunciations(word)) for word in ("tomato", "cat")] == [1, 1]
    (tmp_path / "b.dict").write_text("Größe\t0.99\t0.1\tɡ ʁ øː s ə\n", encoding="utf-8")
    german = Lexicon(read_lexicon(tmp_path / "b.dict"), language="xx")
    assert [german.pronunciations(word) for word in german.words("Größe: cat 3")] == [
        [("ɡ", "ʁ", "øː", "s", "ə")],
        [],
        [],
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("a AH\nb\n", "line 2: .* no phones"), ("a AH B IY K D\nb zhong1", "line 2: .* not an")]
)
def test_a_bad_lexicon_names_the_line(tmp_path, text, message):
    (tmp_path / "a.dict").write_text(text)
    with pytest.raises(InputError, match=message):
        read_lexicon(tmp_path / "a.dict")
