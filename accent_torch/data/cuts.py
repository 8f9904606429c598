"""lhotse's manifests: cuts, or recordings with their supervisions. Each supervision is a row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accent_torch.data.listings import from_above, span_cells
from accent_torch.data.records import Columns, Record
from accent_torch.data.sources import Unavailable
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.files import read_text
from accent_torch.formats.tables import first_object, json_objects

Fields = dict[str, Any]
_TOLERANCE_SECONDS = 1e-3  # lhotse's own, for a supervision that outlasts its cut
_SOURCES = {
    "command": ("a shell command, which is never run", "write its output to a file first"),
    "url": ("a URL, which is never opened", "download it first"),
}
_ENDINGS = (".jsonl.gz", ".jsonl", ".json.gz", ".json")
_SAVE = "write it to a file first, with CutSet.save_audios"


def _kind(fields: Fields) -> str:
    if "id" not in fields or fields.keys() & {"path", "file_name", "audio_filepath"}:
        return ""
    if str(fields.get("type")).endswith("Cut"):
        return "cuts"
    if {"sources", "sampling_rate"} <= fields.keys():
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= fields.keys() else ""


def is_lhotse(text: str) -> bool:
    return bool(_kind(first_object(text)))


def lhotse_records(path: Path, text: str, columns: Columns, read: set[Path]) -> Iterator[Record]:
    """Recordings and supervisions find each other by their files' names. `read` gains the other of the two."""
    files = {(kind := _kind(first_object(text))): (path, text)}
    if kind != "cuts":
        other = "recordings" if kind == "supervisions" else "supervisions"
        partner = path.with_name(other.join(path.name.rsplit(kind, 1)))
        partners = [partner.with_name(re.sub(r"\.jsonl?(\.gz)?$", end, partner.name)) for end in _ENDINGS]
        if found := next((file for file in [partner, *partners] if kind in path.name and file.is_file()), None):
            files[other] = found, read_text(found)
            read.add(found)
        elif kind == "supervisions":
            raise InputError(
                f'{path}: its recordings must be beside it, under the same name with "recordings" for "supervisions".'
            )
    recordings: dict[str, Fields] = {}
    if "supervisions" in files:
        recordings = {str(own.get("id")): own for _, own in json_objects(*files["recordings"], arrays=True)}
        kind, (path, text) = "supervisions", files["supervisions"]
    for line, fields in json_objects(path, text, arrays=True):
        try:
            if kind == "supervisions":
                recording = recordings.get(str(fields["recording_id"]))
                fields = {"id": fields["id"], "recording": recording, "supervisions": [fields]}
            elif kind == "recordings":
                fields = {"id": fields["id"], "recording": fields, "custom": fields.get("custom")}
            yield from _of_cut(fields, path, line, columns)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            cause = f'it has no "{error.args[0]}"' if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {line}: not one of lhotse's {kind} ({cause}).") from None


def _of_cut(cut: Fields, path: Path, line: int, columns: Columns) -> Iterator[Record]:
    inner = [own for track in cut.get("tracks", ()) for own in track["cut"].get("supervisions", ())]
    supervisions = cut.get("supervisions") or inner[:1] or [{}]  # a mixed cut fails, but under its speaker and label
    for own in supervisions:
        name = cut["id"] if len(supervisions) == 1 else f"{cut['id']}-{own['id']}"
        custom = {**(cut.get("custom") or {}), **(own.get("custom") or {})}
        said = {key: own[key] for key in ("speaker", "gender", "language", "text") if own.get(key) is not None}
        fields = columns.folded({**custom, **said, "custom": custom, "id": name})
        for column in {"path", "start", "end", "channel"} - {*columns.given.values()}:
            fields.pop(column, None)
        cells, source = columns.cells(fields, f"{path}, line {line}"), None
        try:
            signal, whole = _signal(cut, own)
            cells = signal | {"path": from_above(signal["path"], path)} | cells
            if not whole:
                cells.pop("transcript", None)
        except ItemError as error:
            source = Unavailable(error.failure)
        yield Record(str(path), line, cells, source)


def _signal(cut: Fields, supervision: Fields) -> tuple[dict[str, str], bool]:
    """The cells for its file, span and channel, and whether all of the supervision lies in the cut."""
    if cut.get("type") in ("MixedCut", "PaddingCut"):
        raise ItemError("a mixed or padded cut", _SAVE)
    if not (recording := cut.get("recording")):
        raise ItemError("no audio", "the manifest has no recording for it")
    if changes := {own["name"] for own in recording.get("transforms") or ()} - {"Resample"}:
        raise ItemError("an augmented recording", f"{', '.join(sorted(changes))}; {_SAVE}")
    source, channel = _source(recording["sources"], _channels(cut), _channels(supervision))

    length, first = float(recording["duration"]), float(cut.get("start", 0))
    last = first + float(cut.get("duration", length))
    start = first + float(supervision.get("start", 0))
    end = start + float(supervision["duration"]) if supervision else last
    whole = first - _TOLERANCE_SECONDS <= start and end <= last + _TOLERANCE_SECONDS
    start, end = max(start, first), min(end, last)
    if not 0 <= start < end - _TOLERANCE_SECONDS:
        raise ItemError("no audio", "the supervision lies outside its cut or recording")
    cells = span_cells(start, None if start == 0 and end > length - _TOLERANCE_SECONDS else end)
    return cells | {"path": str(source["source"])} | ({} if channel is None else {"channel": str(channel)}), whole


def _channels(fields: Fields) -> set[int]:
    given = fields.get("channel")
    return set() if given is None else {int(channel) for channel in (given if isinstance(given, list) else [given])}


def _source(sources: list[Fields], of_cut: set[int], of_supervision: set[int]) -> tuple[Fields, int | None]:
    """The one that holds the channels, and the channel within it unless all of its channels are meant."""
    held = [[int(channel) for channel in source["channels"]] for source in sources]
    wanted = (of_cut & of_supervision) or of_cut or of_supervision or {channel for own in held for channel in own}
    for source, own in zip(sources, held, strict=True):
        if wanted == set(own) or (len(wanted) == 1 and wanted <= set(own)):
            if source["type"] != "file":
                other = f'a source of the type "{source["type"]}"', _SAVE
                raise ItemError(*_SOURCES.get(source["type"], other))
            return source, None if wanted == set(own) else own.index(min(wanted))
    raise ItemError("unclear channel", f"channels {sorted(wanted)} are not one file or one channel; use to_mono()")
