"""CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from accent_torch.errors import InputError
from accent_torch.formats.files import read_text, unescape

Record = tuple[int, dict[str, str]]
_HEADER_SEARCH_LINES = 100
PADDING = " \t\n\xa0\u200b\ufeff\u3000\u202f\x1a\0"
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)  # numbers stay as written


def read_table(
    path: Path, key: str, columns: Collection[str], literal_quotes: bool = False, text: str | None = None
) -> Iterator[Record]:
    """Yield each row's line number and its filled cells among `columns`. Every cell is text.

    The header is the first line that names the column `key`, in any case; that also settles the separator. `text` is
    the file's, if that has been read.
    """
    text = read_text(path) if text is None else text
    if is_json(text):
        return _json_lines(path, text, columns)
    line, header, separator = _find_header(path, text, [key])
    for name in columns:
        if header.count(name) > 1:
            raise InputError(f'{path}, line {line}: two columns are called "{name}". Rename one.')
    return _delimited(path, text, line, header, separator, columns, literal_quotes)


def column_names(path: Path, text: str, keys: Sequence[str]) -> list[str]:
    """In lower case: those of the first JSON object, or of the header that names one of the keys."""
    if is_json(text):
        return [name.strip().casefold() for name in first_object(text)]
    return _find_header(path, text, keys)[1]


def _find_header(path: Path, text: str, keys: Sequence[str]) -> tuple[int, list[str], str]:
    for number, line in enumerate(islice(_lines(text), _HEADER_SEARCH_LINES), 1):
        headers = [(number, _header(line, separator), separator) for separator in ",;\t|"]
        if found := [option for option in headers if any(key in option[1] for key in keys)]:
            return max(found, key=lambda option: len(option[1]))
    first = text.lstrip().partition("\n")[0][:80]
    raise InputError(
        f'{path}, line 1: no header names a "{keys[0]}" column' + (f" (found {first!r})." if first else ".")
    )


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _header(line: str, separator: str) -> list[str]:
    """The names in lower case. OpenFace's X_0 is not its x_0, though."""
    names = [cell.strip(PADDING + '"') for cell in next(csv.reader([line[:100_000]], delimiter=separator))]
    written = set(names)
    return [name if name[-1:].isdigit() and name.casefold() in written else name.casefold() for name in names]


def _delimited(
    path: Path, text: str, above: int, header: list[str], separator: str, columns: Collection[str], literal_quotes: bool
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    wanted = [(index, name) for index, name in enumerate(header) if name in columns]
    width = max(index for index, name in enumerate(header) if name) + 1
    consumed: list[str] = []

    def remember() -> Iterator[str]:
        for line in islice(_lines(text), above, None):
            consumed.append(line)
            yield line

    reader = csv.reader(
        remember(), delimiter=separator, skipinitialspace=True, quotechar=None if literal_quotes else '"'
    )
    try:
        for cells in reader:
            line = above + reader.line_num - len(consumed) + 1
            if len(consumed) > 1 and _swallows_rows(consumed, separator, width):
                raise InputError(
                    f'{path}, line {line}: a quotation mark is not closed. Write it twice ("") or remove it.'
                )
            consumed.clear()
            if any(cell.strip(PADDING) for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}. "
                    f"Put quotation marks around text that contains {separator!r}."
                )
            record = {
                name: cell for i, name in wanted if i < len(cells) and (cell := unescape(cells[i].strip(PADDING)))
            }
            comment = len(cells) == 1 < width and cells[0].startswith("#")
            if not comment and any(cell.casefold() != name for name, cell in record.items()):  # nor a repeated header
                yield line, record
    except csv.Error as error:
        raise InputError(f"{path}, line {above + reader.line_num}: {error}.") from None


def _swallows_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether a cell of several lines comes from a stray quotation mark, and not from a line break typed into it."""
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return all(line.count(separator) == width - 1 for line in lines)


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def first_object(text: str) -> dict[str, Any]:
    """Of JSON Lines or of a JSON array. It is empty if there is none."""
    with suppress(ValueError, RecursionError):
        return _JSON.raw_decode(text, text.index("{"))[0] if is_json(text) else {}
    return {}


def json_objects(path: Path, text: str, arrays: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object, with numbers as text. With `arrays`, the file may be one array of objects."""
    if arrays and (opening := re.match(r"\s*\[\s*", text)):
        yield from _array_objects(path, text, opening.end())
        return
    for line, content in enumerate(_lines(text), 1):
        if not (content := content.strip(PADDING)):
            continue
        try:
            record = _JSON.decode(content)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: not a JSON object. JSON Lines has one whole object on each line.")
        yield line, record


def _array_objects(path: Path, text: str, at: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """One at a time, so that each has its line."""
    line, gap = 1 + text.count("\n", 0, at), re.compile(r"\s*,?\s*")
    while not text.startswith("]", at):
        try:
            record, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or not (following := gap.match(text, end)):
            raise InputError(f"{path}, line {line}: not a JSON object.")
        yield line, record
        line, at = line + text.count("\n", at, following.end()), following.end()


def _json_lines(path: Path, text: str, columns: Collection[str]) -> Iterator[Record]:
    for line, record in json_objects(path, text):
        cells = {name.strip().casefold(): value for name, value in record.items() if value is not None}
        for name in cells.keys() & columns:
            if isinstance(cells[name], list | dict):
                raise InputError(f'{path}, line {line}: "{name}" must be text or a number.')
        yield line, {name: cell for name in cells.keys() & columns if (cell := str(cells[name]).strip(PADDING))}


def parse_seconds(cell: str) -> float:
    """Read `1.5`, `1,5`, `1,200.5` or `0:01.5`. Raises ValueError for anything else, negative times included."""
    if grouped := re.fullmatch(r"\d{1,3}([,.'\s])\d{3}(?!\1)[,.]\d+", cell):
        cell = cell.replace(grouped[1], "")
    parts = cell.replace(",", ".").split(":")
    seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    if len(parts) > 3 or "_" in cell or cell.startswith("-") or not math.isfinite(seconds):
        raise ValueError(cell)
    return seconds
