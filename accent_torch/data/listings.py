"""Text files that list recordings: our own manifests, an audio folder's metadata, NeMo's and Common Voice's."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accent_torch.data.records import FILE_NAMES, Columns, Record
from accent_torch.errors import InputError
from accent_torch.formats.tables import column_names, is_json, json_objects, parse_seconds, read_table

_NEMO = "audio_filepath"


def listed_records(path: Path, text: str, columns: Columns, of_folder: bool) -> Iterator[Record]:
    """In our own manifests, only our own names count. In a folder's metadata, "file_name" goes before "path"."""
    keys = [*FILE_NAMES, "path"] if of_folder else ["path", *FILE_NAMES]
    keys = columns.usual["path"] if "path" in columns.given else [*keys, _NEMO]
    columns.saw(header := column_names(path, text, keys))
    key = next((key for key in keys if key in header), keys[0])
    common_voice = key == "path" and {"client_id", "up_votes"} <= {*header} and (path.parent / "clips").is_dir()
    lines: Iterator[tuple[int, dict[str, Any]]]
    if is_json(text):
        lines = ((line, columns.folded(fields)) for line, fields in json_objects(path, text))
    else:
        wanted = {name for names in columns.exact.values() for name in names}
        wanted = wanted if key == "path" and not common_voice else columns.names | {"offset", "duration"}
        lines = read_table(path, key, wanted & {*header}, common_voice, text)
    for line, fields in lines:
        place, name = f"{path}, line {line}", ""
        if key != "path":
            fields = {column: value for column, value in fields.items() if column != "path"}
        cells = columns.cells(fields, place, exact=key == "path" and not common_voice)
        if key == _NEMO and "path" in cells:
            cells = _nemo_span(fields.get("offset"), fields.get("duration"), place) | cells
            name = "" if "offset" in fields else os.path.splitext(cells["path"])[0]  # noqa: PTH122
            cells["path"] = from_above(cells["path"], path)
        elif common_voice and "path" in cells and not os.path.lexists(path.parent / cells["path"]):
            cells["path"] = f"clips/{cells['path']}"
        yield Record(str(path), line, cells, name=name)


def _nemo_span(offset: object, duration: object, place: str) -> dict[str, str]:
    """NeMo reads `duration` seconds from `offset`, or to the end if that is 0."""
    try:
        start, seconds = (parse_seconds(str(value or 0)) for value in (offset, duration))
    except ValueError:
        raise InputError(f'{place}: "offset" and "duration" must be times in seconds, such as 1.5.') from None
    if seconds and offset is None and (decimals := len(str(duration).partition(".")[2])) > 1:
        seconds += 0.1**decimals  # it is the file's own length, and rounding must not cut off the last phone
    return span_cells(start, start + seconds if seconds else None)


def span_cells(start: float, end: float | None) -> dict[str, str]:
    return {name: f"{value:.9f}" for name, value in (("start", start), ("end", end)) if value is not None}


def from_above(written: str, manifest: Path) -> str:
    """Toolkits write paths that start from the folder in which they ran, which is often above the manifest."""
    if os.path.isabs(written) or os.path.lexists(manifest.parent / written):  # noqa: PTH117
        return written
    places = (folder / written for folder in (Path.cwd(), *manifest.absolute().parents))
    return str(next(filter(os.path.lexists, places), written))
