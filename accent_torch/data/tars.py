"""WebDataset shards. Members whose names agree up to the first dot are one sample: its media, and text beside it."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accent_torch.data.records import AUDIO_SUFFIXES, VIDEO_SUFFIXES, Columns, Record, say
from accent_torch.data.sources import Shard, Source, TarMember, Unavailable
from accent_torch.errors import Failure, InputError
from accent_torch.formats.files import is_gzipped

MAX_SIDECAR_BYTES = 1 << 24
_MEDIA = AUDIO_SUFFIXES | VIDEO_SUFFIXES
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")


class _Sample:
    def __init__(self, key: str) -> None:
        self.key, self.extensions = key, set[str]()
        self.media: list[tuple[str, str, Source]] = []  # with their extensions and names
        self.fields: dict[str, Any] = {}


def tar_records(path: Path, columns: Columns) -> Iterator[Record]:
    """Only headers and text are read. Nothing is extracted, and no member is unpickled."""
    try:
        shard, gzipped = Shard.at(path), is_gzipped(path)
        with tarfile.open(path, "r:gz" if gzipped else "r:") as archive:
            samples = _samples(archive, shard, gzipped, columns)
    except (tarfile.TarError, OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(
            f"{path}: not a plain or gzipped tar file, or a damaged one ({error}). Copy or fetch it again."
        ) from None
    for number, sample in enumerate(samples):
        if len(sample.media) > 1:
            raise InputError(
                f'{path}: the sample "{sample.key}" has several recordings. Choose with --data.columns.path '
                f"{' or '.join(extension for extension, _, _ in sample.media[:5])}."
            )
        columns.saw(sample.extensions)
        for _, name, source in sample.media:
            cells = columns.cells(columns.folded(sample.fields), f"{path}, sample {number}")
            yield Record(str(path), number, cells | {"path": name}, source, "sample")
    if bare := [sample for sample in samples if not sample.media]:
        first = f"{bare[0].key}, with {', '.join(sorted(bare[0].extensions))}"
        say(f"{path}: left out {len(bare):,} of {len(samples):,} samples without audio or video (first: {first}).")


def _samples(archive: tarfile.TarFile, shard: Shard, gzipped: bool, columns: Columns) -> list[_Sample]:
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}  # the members of a folder that `tar` has packed are in no order
    for member in archive:
        name = member.name.removeprefix("./")
        if member.isdir() or not (found := _NAME.fullmatch(name)) or re.match(r"__[^/]*__($|/)", name):
            continue
        key, extension = found[1], found[2].casefold()
        if key not in latest or extension in latest[key].extensions:
            samples.append(_Sample(key))
            latest[key] = samples[-1]
        (sample := latest[key]).extensions.add(extension)
        ending, plain = extension.rpartition(".")[2], member.isreg() and not member.issparse()
        if extension == columns.given["path"] if "path" in columns.given else f".{ending}" in _MEDIA:
            source: Source = TarMember(shard, member.offset_data, member.size, name, gzipped)
            if not plain:
                source = Unavailable(Failure("not a file", f"{name} is a link; use tar -h --hard-dereference"))
            sample.media.append((extension, name, source))
        elif plain and (ending == "json" or extension in columns.names):
            content = _sidecar(archive, member, ending == "json", f"{shard.path}, {name}")
            sample.fields = (content if isinstance(content, dict) else {}) | sample.fields | {extension: content}
    # tarfile takes a damaged or missing header for the end.
    assert archive.fileobj
    archive.fileobj.seek(archive.offset)
    if len(end := archive.fileobj.read(1 << 16)) < tarfile.BLOCKSIZE or any(end):
        raise tarfile.ReadError(f"neither a header nor the end at byte {archive.offset}")
    return samples


def _sidecar(archive: tarfile.TarFile, member: tarfile.TarInfo, is_json: bool, place: str) -> Any:
    if member.size > MAX_SIDECAR_BYTES:
        raise InputError(f"{place}: larger than the limit of {MAX_SIDECAR_BYTES >> 20} MiB for text in a shard.")
    file = archive.extractfile(member)
    assert file
    try:
        text = file.read().decode("utf-8-sig")
        return json.loads(text) if is_json else text
    except (ValueError, RecursionError):
        raise InputError(f"{place}: not {'JSON' if is_json else 'UTF-8 text'}. Write the shard again.") from None
