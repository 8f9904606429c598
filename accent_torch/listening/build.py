"""Write a listening test: a folder for the listeners, and beside it the key, which they must not get."""

import hashlib
import random
import string
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import jinja2

from accent_torch.data import splits
from accent_torch.data.manifest import Row, near_duplicates
from accent_torch.errors import InputError
from accent_torch.formats.files import write_file
from accent_torch.listening.answers import STRENGTHS, Segment, write_key
from accent_torch.listening.excerpts import Cutter, as_wav
from accent_torch.model.predictions import summarise


def key_beside(folder: Path) -> Path:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    return named.with_name(f"{named.name}-key.csv")


def build_test(rows: Sequence[Row], folder: Path, count: int, seconds: float, rate: int, seed: int) -> str:
    """Returns a summary. Nothing that exists is replaced: answers are worthless without the key of their own test."""
    key = key_beside(folder)
    for path in (key, folder):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists, and may belong to a test that is under way. Give --out another name.")
    rows = [rows[index] for index in splits.in_splits(rows, "test")]
    splits.refuse(splits.missing_cells(rows, "speaker", "label"))
    splits.refuse(iter(near_duplicates(rows, "label")))
    if len(classes := sorted({row.label for row in rows})) < 2:
        raise InputError(f'{rows[0].manifest}: every row has the label "{classes[0]}". Listeners need two or more.')
    if count < len(classes):
        raise InputError(f"--segments must be at least {len(classes)}, one for each class.")

    cutter = Cutter(seconds, rate, seed)
    cuts = [cut for one_of_each in islice(cutter.rounds(rows), count // len(classes)) for cut in one_of_each]
    read = summarise("Used", (dict.fromkeys(cut.row for cut in cuts) | cutter.failures).items())
    if not cuts:
        raise InputError(f"A class has no recording with speech that could be read.\n{read}")
    # Names hang on the sound and not on the seed alone, so they cannot be worked out, nor shared by another test.
    sounds = [as_wav(cut.samples, rate) for cut in cuts]
    test = hashlib.sha256(b"".join(sounds)).hexdigest()
    draw = random.Random(test)
    names = ["s" + "".join(draw.choices(string.ascii_lowercase, k=11)) for _ in cuts]  # no spreadsheet alters these
    chosen = sorted(zip(names, cuts, sounds, strict=True))
    write_key(key, (Segment(name, c.row.id, c.row.speaker, c.row.label, c.start, c.end) for name, c, _ in chosen))
    for name, _, sound in chosen:
        write_file(folder / "audio" / f"{name}.wav", sound)
    page = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True).get_template("test.html")
    settings = {"id": "".join(sorted(names)[:2]), "segments": sorted(names), "accents": classes}
    write_file(folder / "index.html", page.render(settings=settings, strengths=STRENGTHS))

    fewer = f" That is fewer than {count}, to keep the classes even." if len(cuts) < count else ""
    return (
        f"{read}\nWrote {len(cuts)} segments of {len({cut.row.speaker for cut in cuts})} speakers, "
        f"{len(cuts) // len(classes)} of each class.{fewer}\n"
        f"Give the folder {folder} to the listeners; they open index.html. Keep {key} to yourself.\n"
        f"To score their files, add to `evaluate` or `test`: --listening_key {key} --answers FOLDER"
    )
