"""Turn corpora in known layouts into manifests."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from accent_torch.data.labels import LabelMap, listed_accents
from accent_torch.data.manifest import MIX, Row, media_files, original_name, parse_channel, rows_from_files
from accent_torch.data.records import COLUMNS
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
    """a TSV of any Common Voice release, scripted or spontaneous, with its audio folder beside it"""
    if source.is_dir():
        source = next(source.glob("ss-corpus-*.tsv"), source / "validated.tsv")
    columns = "client_id path sentence gender accent accents up_votes down_votes age audio_file transcription".split()
    for line, cells in read_table(source, "client_id", columns, literal_quotes=True):
        folder, name = ("audios", cells["audio_file"]) if "audio_file" in cells else ("clips", cells.get("path"))
        if not name or not (cells.get("up_votes", "0") + cells.get("down_votes", "0")).isdigit():
            yield Failure("cells are shifted or missing", f"{source}, line {line}")
            continue
        clip = source.parent / folder / name
        accents = listed_accents(cells.get("accents") or cells.get("accent", ""))
        yield Row(
            "",
            str(clip if clip.suffix else clip.with_suffix(".mp3")),  # the first release leaves the extension out
            cells.get("client_id", ""),
            accents,
            cells.get("gender", ""),
            transcript=cells.get("sentence") or cells.get("transcription", ""),
            failure=Failure("several accents, which --labels can map to one", accents) if "|" in accents else None,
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
            start = parse_seconds(times[0]) if times else 0
            end = parse_seconds(times[1]) if times and not re.fullmatch(r"-1(\.0*)?", times[1]) else None
            channel = parse_channel("".join(times[2:]))
        except (ValueError, IndexError):
            raise InputError(
                f'{source / "segments"}: "{name}" needs a start and an end in seconds, and may have a channel.'
            ) from None
        if (entry := recordings.get(recording)) is None:
            yield Failure("not in wav.scp", recording)
        elif (decoded := _kaldi_file(entry)) is None:
            yield Failure("a shell command in wav.scp, which is never run; convert the audio to files first", recording)
        else:
            # Kaldi's relative paths start from the recipe's folder, which is some way above the data directory.
            places = [base / decoded[0] for base in (source, Path(), *source.resolve().parents)]
            speaker = speakers.get(name, "")
            yield Row(
                name,
                str(next(filter(os.path.exists, places), places[0])),
                speaker,
                labels.get(name) or accents.get(speaker, ""),
                genders.get(speaker, ""),
                start=start,
                end=end,
                transcript=texts.get(name, ""),
                channel=channel if decoded[1] is None else decoded[1],
            )


# Commands that only decode one whole file: their options, and those that may follow the file.
_DECODERS = [
    r"sph2pipe(?: -f \w+| -p| -c (?P<from_1>[12]))* {file}",
    r"flac(?: -[cds]+| --(?:silent|decode|stdout))+ {file}",
    r"cat {file}",
    r"sox{sox} {file}{sox} -(?: (?:remix (?P<from_1>[1-9])|rate \d+k?|channels 1))*",
    r"ffmpeg{ffmpeg} -i {file}{ffmpeg} (?:-|pipe:1?)",
]
_PARTS = {
    "file": r"(?P<file>[\w./@+:][\w./@+:-]*|'[^'$`]+'|\"[^\"$`]+\")",
    "sox": r"(?: -[trbec] ?[\w.-]+| -[qRDG]| -V\d?)*",
    "ffmpeg": r"(?: -(?:v|loglevel|f|acodec|c:a|codec:a|ar|ac|ab|b:a|sample_fmt|threads) \w+"
    r"| -(?:vn|y|nostdin|hide_banner|nostats))*",
}


def _kaldi_file(entry: str) -> tuple[str, int | None] | None:
    """The file of a wav.scp entry, and its channel if a command chooses one. None for any other command."""
    if "|" not in entry:
        return entry, None
    for pattern in _DECODERS:
        if found := re.fullmatch(rf"(?:\S*/)?{pattern.format(**_PARTS)} ?\|", " ".join(entry.split())):
            channel = found.groupdict().get("from_1")
            return found["file"].strip("'\""), int(channel) - 1 if channel else None
    return None


def _timit(source: Path) -> Found:
    """TIMIT; the label is the dialect region, and TRAIN and TEST folders give the split"""
    for row in rows_from_files(media_files(source)):
        if (path := original_name(Path(row.path))) != Path(row.path) and path.exists():
            yield Failure("a converted copy of a file that is listed", row.path)
            continue
        found = re.search(
            r"(?:/(train|test))?/(dr[1-8])[/-](([mf])[a-z]{3}\d)$", path.absolute().parent.as_posix().lower()
        )
        if not found or not row.alignment:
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
        listed = LabelMap(labels)
        rows = [_relabelled(row, listed) for row in rows]
    skipped += [row.failure for row in rows if row.failure]
    rows = [row for row in rows if not row.failure]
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
            return _relative(Path(folder).resolve() / name, home)
        return "mix" if column == "channel" and value == MIX else value

    columns = [
        column
        for column in COLUMNS
        if any(getattr(row, column) or (column, row.channel) == ("channel", 0) for row in rows)
    ]
    write_csv(out, columns, ([cell(row, column) for column in columns] for row in rows))
    hints = {"speaker": "--speaker REGEX", "label": "--labels FILE"}
    notes += [
        f"  Some rows have no {c}, which fitting needs. See {hint}."
        for c, hint in hints.items()
        if not all(getattr(row, c) for row in rows)
    ]
    return "\n".join([f"Wrote {len(rows)} rows to {out}.", *notes])


def _relative(path: Path, start: Path) -> str:
    try:
        return os.path.relpath(path, start)
    except ValueError:  # it is on another drive
        return str(path)


def _find_speaker(pattern: str, row: Row, source: Path) -> str:
    try:
        found = re.search(pattern, Path(_relative(Path(row.path), source)).as_posix())
    except re.error as error:
        raise InputError(f"--speaker is not a regular expression: {error}.") from None
    if not found:
        raise InputError(f"{row.path}: --speaker finds nothing in this path.")
    return found[1 if found.lastindex else 0] or ""


def _relabelled(row: Row, listed: LabelMap) -> Row:
    label = listed(row)
    return row._replace(label=label, failure=None if label else row.failure)
