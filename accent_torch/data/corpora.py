"""Turn corpora in known layouts into manifests."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from accent_torch.data.manifest import COLUMNS, Row, media_files, rows_from_files
from accent_torch.errors import Failure, InputError
from accent_torch.formats.files import read_text, write_csv
from accent_torch.formats.tables import parse_seconds, read_table

Found = Iterator[Row | Failure]


def _folders(source: Path) -> Found:
    """SOURCE/<label>/<speaker>/<recordings>; without speaker folders, give --speaker"""
    for row in rows_from_files(media_files(source)):
        *folders, _ = Path(row.path).relative_to(source).parts
        label, speaker, *_ = *folders, "", ""
        yield row._replace(id="", label=label, speaker=speaker)


def _common_voice(source: Path) -> Found:
    """a TSV of any Common Voice release, with its clips folder beside it"""
    if source.is_dir():
        source = source / "validated.tsv"
    columns = ("client_id", "path", "sentence", "gender", "accent", "accents", "up_votes", "down_votes", "age")
    for line, cells in read_table(source, "client_id", columns, literal_quotes=True):
        if "path" not in cells or not (cells.get("up_votes", "0") + cells.get("down_votes", "0")).isdigit():
            yield Failure("cells are shifted or missing", f"{source}, line {line}")
            continue
        clip = source.parent / "clips" / cells["path"]
        yield Row(
            "",
            str(clip if clip.suffix else clip.with_suffix(".mp3")),  # the first release leaves the extension out
            cells.get("client_id", ""),
            cells.get("accents") or cells.get("accent", ""),
            cells.get("gender", ""),
            transcript=cells.get("sentence", ""),
        )


def _kaldi_table(path: Path, required: bool = False) -> dict[str, str]:
    lines = read_text(path).split("\n") if required or path.exists() else []
    return {fields[0]: "".join(fields[1:]).strip() for line in lines if (fields := line.split(None, 1))}


def _kaldi(source: Path) -> Found:
    """a data directory; labels come from utt2accent, spk2accent, utt2lang or --labels"""
    recordings = _kaldi_table(source / "wav.scp", required=True)
    speakers = _kaldi_table(source / "utt2spk", required=True)
    texts, genders, accents = (_kaldi_table(source / name) for name in ("text", "spk2gender", "spk2accent"))
    labels = _kaldi_table(source / "utt2accent") or _kaldi_table(source / "utt2lang")
    for name, segment in (_kaldi_table(source / "segments") or {name: name for name in recordings}).items():
        recording, *times = segment.split() or [""]
        try:
            start, end = (
                (parse_seconds(times[0]), None if times[1] == "-1" else parse_seconds(times[1])) if times else (0, None)
            )
        except (ValueError, IndexError):
            raise InputError(f'{source / "segments"}: "{name}" needs a start and an end in seconds.') from None
        if (entry := recordings.get(recording)) is None:
            yield Failure("not in wav.scp", recording)
        elif (path := _kaldi_path(entry)) is None:
            yield Failure("a shell command in wav.scp, which is never run; convert the audio to files first", recording)
        else:
            # Kaldi's relative paths start from the recipe's folder, which is usually two above the data directory.
            places = [base / path for base in (source, Path(), source / "..", source / "../..")]
            speaker = speakers.get(name, "")
            yield Row(
                name,
                str(next((place for place in places if place.exists()), places[0])),
                speaker,
                labels.get(name) or accents.get(speaker, ""),
                genders.get(speaker, ""),
                start=start,
                end=end,
                transcript=texts.get(name, ""),
            )


def _kaldi_path(entry: str) -> str | None:
    """The file of a wav.scp entry. A command that only decodes one whole file is read as that file."""
    if "|" not in entry:
        return entry
    decoding = re.fullmatch(
        r"(?:\S*sph2pipe(?: -f wav| -p)*|flac(?: -[cds]+)+|cat) ([\w./@+-]+) ?\|", " ".join(entry.split())
    )
    return decoding[1] if decoding else None


def _timit(source: Path) -> Found:
    """TIMIT; the label is the dialect region, and TRAIN and TEST folders give the split"""
    for row in rows_from_files(media_files(source)):
        path = Path(row.path)
        found = re.search(
            r"(?:/(train|test))?/(dr[1-8])[/-](([mf])[a-z]{3}\d)$", path.absolute().parent.as_posix().lower()
        )
        if not found or not row.alignment:  # copies converted to "SA1.WAV.wav" have no .phn of their own name
            yield Failure("not a TIMIT sentence with a .phn file", row.path)
            continue
        text = next((read_text(file) for s in (".txt", ".TXT") if (file := path.with_suffix(s)).exists()), "")
        split, region, speaker, gender = found.groups("")
        yield row._replace(
            id="", speaker=speaker, label=region, gender=gender, split=split, transcript=" ".join(text.split()[2:])
        )


def _mobio(source: Path) -> Found:
    """MOBIO's file names, such as m103_01_l11_i0_0.mp4; give --labels"""
    for row in rows_from_files(media_files(source)):
        found = re.match(r"(([mf])\d{3})_\d\d_[prfl]\d\d_", Path(row.path).name.lower())
        yield row._replace(id="", speaker=found[1], gender=found[2]) if found else Failure("not a MOBIO name", row.path)


LAYOUTS: dict[str, Callable[[Path], Found]] = {
    "folders": _folders,
    "common-voice": _common_voice,
    "kaldi": _kaldi,
    "timit": _timit,
    "mobio": _mobio,
}


def write_manifest(kind: str, source: Path, out: Path, labels: Path | None = None, speaker: str | None = None) -> str:
    """Write the manifest, with paths relative to it. Returns a summary, with what was left out and why."""
    if out.exists():
        raise InputError(f"{out} exists, and may hold your edits. Delete it, or give --out another name.")
    if not source.exists():
        raise InputError(f"{source}: no such file or folder.")
    found = list(LAYOUTS[kind](source))
    skipped = [item for item in found if isinstance(item, Failure)]
    rows = [item for item in found if isinstance(item, Row)]
    if speaker is not None:
        rows = [row._replace(speaker=_find_speaker(speaker, row, source)) for row in rows]
    if labels is not None:
        listed = _label_list(labels)
        rows = [row._replace(label=listed.get(row.speaker.casefold(), "")) for row in rows]
    if labels is not None or any(row.label for row in rows):
        skipped += [Failure("no label", row.path) for row in rows if not row.label]
        rows = [row for row in rows if row.label]
    examples = {failure.reason: failure.detail for failure in reversed(skipped)}
    notes = [
        f"  left out {n} x {why} (first: {examples[why]})" for why, n in Counter(f.reason for f in skipped).items()
    ]
    if not rows:
        raise InputError("\n".join([f"{source}: no recordings to list.", *notes]))

    home = out.resolve().parent

    def cell(row: Row, column: str) -> object:
        value = getattr(row, column)
        if value and column in ("path", "alignment", "landmarks"):
            folder, name = os.path.split(value)
            return os.path.relpath(Path(folder).resolve() / name, home)
        return value

    columns = [column for column in COLUMNS if any(getattr(row, column) for row in rows)]
    write_csv(out, columns, ([cell(row, column) for column in columns] for row in rows))
    hints = {"speaker": "--speaker REGEX", "label": "--labels FILE"}
    notes += [
        f"  Some rows have no {c}, which fitting needs. See {hint}."
        for c, hint in hints.items()
        if not all(getattr(row, c) for row in rows)
    ]
    return "\n".join([f"Wrote {len(rows)} rows to {out}.", *notes])


def _find_speaker(pattern: str, row: Row, source: Path) -> str:
    try:
        found = re.search(pattern, Path(os.path.relpath(row.path, source)).as_posix())
    except re.error as error:
        raise InputError(f"--speaker is not a regular expression: {error}.") from None
    if not found:
        raise InputError(f"{row.path}: --speaker finds nothing in this path.")
    return found[1 if found.lastindex else 0] or ""


def _label_list(path: Path) -> dict[str, str]:
    labels: dict[str, str] = {}
    for line, cells in read_table(path, "speaker", ("speaker", "label")):
        if len(cells) == 2 and labels.setdefault(cells["speaker"].casefold(), cells["label"]) != cells["label"]:
            raise InputError(f'{path}, line {line}: speaker "{cells["speaker"]}" has another label further up.')
    if not labels:
        raise InputError(f'{path}: no row has both a "speaker" and a "label".')
    return labels
