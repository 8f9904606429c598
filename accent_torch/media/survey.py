"""Decode a corpus for its fingerprints alone."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accent_torch.data.fingerprints import Fingerprint, picture_fingerprint
from accent_torch.data.manifest import Row, in_reading_order
from accent_torch.data.records import VIDEO_SUFFIXES
from accent_torch.errors import Failure, ItemError
from accent_torch.media.audio import AudioSpan
from accent_torch.media.decoder import Decoder
from accent_torch.media.prefetch import interleaved
from accent_torch.media.speech import SpanPhones, finish
from accent_torch.media.video import read_frames


def _read(row: Row) -> Generator[None, None, Fingerprint]:
    """That of its sound or, if it has none, of its pictures."""
    if not (row.source or os.path.isfile(row.locate(row.path))):  # noqa: PTH113 (pathlib raises for too long a name)
        raise ItemError("missing file")
    try:
        audio, given = AudioSpan(row, 8000), None
        with suppress(ItemError, OSError):  # the check reads the alignments itself, and names what is wrong
            given = SpanPhones(row, audio) if row.alignment else None
        while len(audio.cut(audio.reached, audio.reached + (1 << 20))):
            yield None  # a sign of life
        return finish(audio, given)
    except ItemError as error:
        named_video = Path(row.path).suffix.lower() in VIDEO_SUFFIXES
        if error.failure.reason not in ("no audio track", "silent audio") or not (
            named_video or (not row.path and error.failure.reason == "no audio track")
        ):
            raise
    tokens = []
    for frame in read_frames(row.media, 1000, row.start, row.end, track=row.track):
        tokens.append(frame.token)
        if len(tokens) % 256 == 0:
            yield None
    return picture_fingerprint(tokens)


def survey(rows: Sequence[Row], workers: int, timeout_seconds: float) -> Iterator[tuple[int, Fingerprint | Failure]]:
    """Each row's index, with its fingerprint or what is wrong with its media."""

    def outcome(index: int, decoder: Decoder) -> Generator[Any, None, None]:
        try:
            fingerprint, note = yield from decoder.read(rows[index])
            yield Failure("damaged file", note) if note else fingerprint
        except ItemError as error:
            yield error.failure

    with interleaved(
        in_reading_order(rows, range(len(rows))),
        outcome,
        [Decoder(_read, timeout_seconds) for _ in range(workers)],
        1 << 26,
        lambda index: rows[index].path or index,
    ) as found:
        yield from ((index, own) for index, own in found if own is not None)
