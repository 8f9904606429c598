"""CSV, TSV and JSON Lines, as people and spreadsheets save them."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from accent_torch.errors import InputError
from accent_torch.formats.files import read_text, unescape

Record = tuple[int, dict[str, str]]
_HEADER_SEARCH_LINES = 100
_PADDING = " \t\n\xa0\u200b\ufeff\u3000\u202f\x1a\0"


def read_table(path: Path, key: str, columns: Collection[str], literal_quotes: bool = False) -> Iterator[Record]:
    """Yield each row's line number and its filled cells among `columns`. Every cell is text.

    The header is the first line that names the column `key`, in any case; that also settles the separator.
    """
    text = read_text(path)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_lines(path, text, columns)
    for skipped, line in enumerate(islice(_lines(text), _HEADER_SEARCH_LINES)):
        headers = [(_header(line, separator), separator) for separator in ",;\t|"]
        if found := [(header, separator) for header, separator in headers if key in header]:
            header, separator = max(found, key=lambda option: len(option[0]))
            for name in columns:
                if header.count(name) > 1:
                    raise InputError(f'{path}, line {skipped + 1}: two columns are called "{name}". Rename one.')
            return _delimited(path, text, skipped + 1, header, separator, columns, literal_quotes)
    first = text.lstrip().partition("\n")[0][:80]
    raise InputError(f'{path}, line 1: no header names a "{key}" column' + (f" (found {first!r})." if first else "."))


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _header(line: str, separator: str) -> list[str]:
    """The names in lower case. OpenFace's X_0 is not its x_0, though."""
    names = [cell.strip(_PADDING + '"') for cell in next(csv.reader([line[:100_000]], delimiter=separator))]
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
            if any(cell.strip(_PADDING) for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}. "
                    f"Put quotation marks around text that contains {separator!r}."
                )
            record = {
                name: cell for i, name in wanted if i < len(cells) and (cell := unescape(cells[i].strip(_PADDING)))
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


def _json_lines(path: Path, text: str, columns: Collection[str]) -> Iterator[Record]:
    for line, content in enumerate(_lines(text), 1):
        if not (content := content.strip(_PADDING)):
            continue
        try:
            record = json.loads(content, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: not a JSON object. JSON Lines has one whole object on each line.")
        cells = {name.strip().casefold(): value for name, value in record.items() if value is not None}
        for name in cells.keys() & columns:
            if isinstance(cells[name], list | dict):
                raise InputError(f'{path}, line {line}: "{name}" must be text or a number.')
        yield line, {name: cell for name in cells.keys() & columns if (cell := str(cells[name]).strip(_PADDING))}


def parse_seconds(cell: str) -> float:
    """Read `1.5`, `1,5`, `1,200.5` or `0:01.5`. Raises ValueError for anything else, negative times included."""
    if grouped := re.fullmatch(r"\d{1,3}([,.'\s])\d{3}(?!\1)[,.]\d+", cell):
        cell = cell.replace(grouped[1], "")
    parts = cell.replace(",", ".").split(":")
    seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
    if len(parts) > 3 or "_" in cell or cell.startswith("-") or not math.isfinite(seconds):
        raise ValueError(cell)
    return seconds
