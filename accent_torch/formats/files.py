"""Reading users' text files, and writing files that are whole or absent."""

import csv
import gzip
import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import webencodings

from accent_torch.errors import InputError

MAX_TEXT_BYTES = 1 << 31
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")


def is_gzipped(path: Path) -> bool:
    """A pipe is not looked into, since it can be read only once."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: a damaged gzip file ({error}). Copy or fetch it again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_head(path: Path) -> bytes:
    """Enough of a file, gzipped or not, to tell its format by."""
    with _opened(path) as file:
        return file.read(1 << 16)


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark, gzipped or not, and make every line end in a newline character."""
    with _opened(path) as file:
        size = path.stat().st_size
        if isinstance(file, gzip.GzipFile):  # it is measured first, so that one past the limit takes no memory
            size = file.seek(MAX_TEXT_BYTES + 1)
            file.seek(0)
        if size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 30} GiB for a text file. Split it.")
        content = file.read()
    try:
        text: str = webencodings.decode(content, "utf-8", errors="strict")[0]
        del content
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to, which takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as f,
    ):
        writer = csv.writer(f)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    if cell != cell:  # NaN
        return None
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    """Undo the apostrophe that `write_csv` adds."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def is_writable(folder: Path) -> bool:
    """Whether a file can be made in it or, if it does not exist yet, in the nearest folder above it that does."""
    return os.access(next(place for place in (folder, *folder.absolute().parents) if place.exists()), os.W_OK)


def as_json(value: object) -> str:
    """What is not a number becomes null, since JSON has no NaN."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2, ensure_ascii=False) + "\n"
