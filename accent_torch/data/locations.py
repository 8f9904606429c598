"""From what `--data.manifest` names to its files, and from each file's content to its format."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from accent_torch.data.cuts import is_lhotse, lhotse_records
from accent_torch.data.listings import listed_records
from accent_torch.data.records import AUDIO_SUFFIXES, FILE_NAMES, SPLITS, VIDEO_SUFFIXES, Columns, Record
from accent_torch.data.tars import tar_records
from accent_torch.errors import InputError
from accent_torch.formats.files import read_head, read_text

MAX_FILES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_TAR = r".*\.(tar|tar\.gz|tgz)"
_METADATA = r"metadata\.(csv|jsonl|parquet)"
# What a folder stands for: its files of the first of these kinds that it has.
_IN_FOLDERS = (_METADATA, rf".*\.parquet|{_TAR}", *(rf".*{kind}.*\.jsonl?(\.gz)?" for kind in ("cuts", "supervisions")))


def is_corpus(path: Path) -> bool:
    """Whether a path that may also be that of media is a manifest's. A folder of media is one only by its metadata."""
    if not os.path.isdir(path):  # noqa: PTH112 (pathlib raises for too long a name)
        return bool(re.fullmatch(rf".*\.((csv|tsv|jsonl?)(\.gz)?|parquet)|{_TAR}", path.name.lower()))
    if not (files := _in_folder(path)) or re.fullmatch(_METADATA, files[0].name):
        return bool(files)
    return not any(file.suffix.lower() in AUDIO_SUFFIXES | VIDEO_SUFFIXES for file in _below(path))


def corpus_records(location: Path, columns: Columns) -> Iterator[Record]:
    files = _files(location)
    splits = _named_splits(files) if "split" not in columns.given else {}
    read: set[Path] = set()
    for file in (file for file in files if file not in read):
        for record in _records(file, columns, read, file != location):
            yield record._replace(cells={"split": splits[file]} | record.cells) if splits else record


def _records(file: Path, columns: Columns, read: set[Path], found: bool) -> Iterator[Record]:
    """`read` gains any other file that this one needed."""
    head, name = read_head(file) if file.is_file() else b"", file.name.lower()
    if head.startswith(b"PAR1") or name.endswith(".parquet"):
        from accent_torch.data.arrow import parquet_records  # pyarrow takes 0.15 s to import

        return parquet_records(file, columns)
    if head[257:262] == b"ustar" or re.fullmatch(rf"{_TAR}|.*\.tar\.\w+", name):
        return tar_records(file, columns)
    text = read_text(file)
    if is_lhotse(text):
        return lhotse_records(file, text, columns, read)
    return listed_records(file, text, columns, found and file.stem == "metadata")


def _files(location: Path) -> list[Path]:
    if not os.path.lexists(location) and re.match(r"pipe:|[a-zA-Z][\w+]+:/", str(location)):
        raise InputError(f"{location}: no URL is opened and no command is run. Fetch the files, and give their path.")
    names = [str(location)] if os.path.lexists(location) else _unbraced(os.path.expanduser(location))  # noqa: PTH111
    files: dict[Path, None] = {}
    for count, name in enumerate(islice(names, MAX_FILES + 1)):
        plain = os.path.lexists(name) or not re.search(r"[*?[]", name)
        if not (found := [name] if plain else sorted(glob.glob(name, recursive=True))):  # noqa: PTH207
            raise InputError(f"{name}: no file matches this pattern.")
        for path in map(Path, found):
            if not os.path.exists(path):  # noqa: PTH110
                raise InputError(f"{path}: No such file or directory.")
            if not (own := _in_folder(path) if path.is_dir() else [path]):
                raise InputError(
                    f'{path}: this folder has no metadata.csv with a "file_name" column, no Parquet or tar shards and '
                    "no lhotse manifests. `accent-torch manifest` lists a folder of recordings."
                )
            files |= dict.fromkeys(own)
        if max(count + 1, len(files)) > MAX_FILES:
            raise InputError(f"{location}: more than the limit of {MAX_FILES:,} files.")
    return list(files)


def _unbraced(pattern: str) -> Iterator[str]:
    """As a shell expands {000..012} and {train,test}."""
    if not (found := _BRACES.search(pattern)) or pattern.count("{") > 100:
        yield pattern
        return
    first, last, listed = found.groups()
    if listed:
        choices = iter(listed.split(","))
    else:
        width = max(len(first), len(last)) * any(re.match(r"0\d", end) for end in (first, last))
        step = 1 if int(first) <= int(last) else -1
        choices = (f"{number:0{width}}" for number in range(int(first), int(last) + step, step))
    for choice in choices:
        yield from _unbraced(pattern[: found.start()] + choice + pattern[found.end() :])


def _below(folder: Path) -> Iterator[Path]:
    for here, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(here, name) for name in names if not name.startswith("."))


def _in_folder(folder: Path) -> list[Path]:
    any_kind = re.compile("|".join(_IN_FOLDERS))
    files = [file for file in _below(folder) if any_kind.fullmatch(file.name)]
    files = sorted(file for file in files if not re.fullmatch(_METADATA, file.name) or _names_files(file))
    return next((found for kind in _IN_FOLDERS if (found := [f for f in files if re.fullmatch(kind, f.name)])), [])


def _names_files(metadata: Path) -> bool:
    """Other tools also write a metadata.csv. Without its zero bytes, the ASCII of UTF-16 is ASCII."""
    with suppress(InputError):
        return (
            metadata.suffix == ".parquet" or FILE_NAMES[0].encode() in read_head(metadata).replace(b"\0", b"").lower()
        )
    return False


def _named_splits(files: Sequence[Path]) -> dict[Path, str]:
    """If the name or the folder of every file gives one split, and not all the same one, as in test-00000.parquet."""
    shared = len(os.path.commonpath([file.absolute().parent for file in files]))
    words = [re.findall("[a-z]+", str(file.absolute())[shared:].lower()) for file in files]
    named = [{SPLITS[word] for word in own if word in SPLITS} for own in words]
    if all(len(own) == 1 for own in named) and len(set.union(*named)) > 1:
        return {file: own.pop() for file, own in zip(files, named, strict=True)}
    return {}
