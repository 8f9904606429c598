"""Whatever a parser is given, it has a result or a named cause. The inputs are good files with random edits."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import write_audio, write_video

from accent_torch.data.corpora import write_manifest
from accent_torch.data.given_phones import given_phones
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.files import read_text
from accent_torch.formats.landmarks import read_landmarks
from accent_torch.formats.lexicons import read_lexicon
from accent_torch.frontends import SegmentFeatures
from accent_torch.media.audio import read_audio
from accent_torch.phonetics import phones as phonetics
from accent_torch.phonetics.lexicon import Lexicon
from accent_torch.store.digests import Digests

GRID = 'File type = "ooTextFile"\n"TextGrid"\n0 2 <exists> 1\n"IntervalTier" "phones" 0 2 2\n0 1 "AA"\n1 2 "SH"\n'
FACE = (
    ",".join(["frame", "face_id", *(f"{axis}_{n}" for axis in "xy" for n in range(68))]) + "\n" + ",".join(["1"] * 138)
)


def phones(path):
    row = Row("a", "a.wav", start=0.5, alignment=str(path))
    SegmentFeatures().inputs(row, Digests())
    return [phonetics.encode(one.label) for one in given_phones(row, 16_000, 2.0)]


def lexicon(path):
    found = Lexicon(read_lexicon(path), "xx")
    return [*map(phonetics.encode, found.symbols), *map(found.pronunciations, found.words(read_text(path)))]


def kaldi(path):
    for name, text in (("wav.scp", "r a.wav"), ("utt2spk", "u s")):
        if name != path.name:
            path.with_name(name).write_text(text)
    return write_manifest("kaldi", path.parent, path.with_name("m.csv"))


TEXTS = {
    "m.csv": (read_manifest, 'path,speaker,start,end,channel\na.wav,"s, 1",0.5,1:02,1\nb.wav,t,,,\n'),
    "m.jsonl": (read_manifest, '{"path": "a.wav", "start": 1, "track": 0}\n{"path": "b.wav"}\n'),
    "a.TextGrid": (phones, GRID),
    "a.ctm": (phones, "a A 0.0 1.0 AA\na A 1.0 0.5 SH\nb 2 0 1 AA\n"),
    "a.mlf": (phones, '#!MLF!#\n"*/a.lab"\n0 10000000 aa\n10000000 20000000 sh\n.\n'),
    "a.phn": (phones, "0 16000 aa\n16000 32000 sh\n"),
    "a.lab": (phones, "signal a\n#\n1.0 121 A:\n2.0 121 S\n"),
    "a.json": (phones, '{"tiers": {"phones": {"type": "interval", "entries": [[0, 1, "ɑ"], [1, 2, "ʃ"]]}}}'),
    "a.csv": (phones, "Begin,End,Label,Type,Speaker\n0,1,AA,phones,s\n1,2,SH,phones,s\n"),
    "a.dict": (lexicon, "l'\t1\tl\neau\t0.5\to\nİz(2) i z # note\n"),
    "face.csv": (read_landmarks, FACE),
    "segments": (kaldi, "u r 0.5 -1 0\n"),
    "wav.scp": (kaldi, "u sox a.wav -t wav - remix 1 |\n"),
}
TOKENS = [
    "",
    "\n",
    "\t",
    " ",
    ",",
    ";",
    '"',
    "-1",
    "0",
    "1e999",
    "1e300",
    "nan",
    "9" * 5000,
    "\0",
    "[",
    "{",
    "#",
    ".",
    "²",
    "𝕒",
    "\\ud800",
    "null",
    "İ",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(TOKENS) | st.text(max_size=3)), max_size=4
)


@pytest.mark.parametrize("name", TEXTS)
@settings(max_examples=int(os.environ.get("ACCENT_TORCH_EXAMPLES", 120)))
@given(edits=EDITS)
@example(edits=[(0, 0, "\f\n")])
@example(edits=[(0.75, 7, "9" * 400)])
def test_text(name, edits):
    read, text = TEXTS[name]
    for place, length, inserted in edits:
        text = text[: (at := int(place * len(text)))] + inserted + text[at + length :]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / name).write_text(text, encoding="utf-8")
        try:
            read(path)
        except (InputError, ItemError) as error:
            assert edits and folder in str(error)


@pytest.fixture(scope="module", params=["a.wav", "a.flac", "a.mp3", "a.ogg", "a.m4a", "a.mkv"])
def media(request, tmp_path_factory):
    path, sound = tmp_path_factory.mktemp("media") / request.param, np.sin(np.arange(8000)) / 2
    if path.suffix == ".mkv":
        return write_video(path, [np.full((32, 32), 9 * n, "u1") for n in range(9)], sound=sound)
    codecs = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".ogg": "libopus", ".m4a": "aac"}
    return write_audio(path, sound, codec=codecs[path.suffix])


@pytest.mark.filterwarnings("ignore::accent_torch.errors.PartlyRead")
@settings(max_examples=int(os.environ.get("ACCENT_TORCH_EXAMPLES", 120)) // 2)
@given(
    keep=st.floats(0, 1) | st.just(1),
    edits=st.lists(st.tuples(st.integers(-300, 300), st.integers(0, 255)), max_size=4),
)
def test_containers(media, keep, edits):
    content = bytearray(media.read_bytes())
    for place, value in edits:
        content[place] = value
    (path := media.with_stem("edited")).write_bytes(content[: int(keep * len(content))])
    try:
        assert all(np.isfinite(block).all() for block in read_audio(path, 8000, end=5))
    except ItemError as error:
        assert (edits or keep < 1) and error.failure.reason
