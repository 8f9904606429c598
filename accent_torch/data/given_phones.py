"""The phones in a row's own alignment file."""

import math
from pathlib import PurePosixPath

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.alignments import TIMIT_RATE, Interval, as_phones, read_intervals


def alignment_names(row: Row) -> tuple[str, ...]:
    """What a CTM or MLF file may call this row's recording."""
    return PurePosixPath(row.path.replace("\\", "/")).stem, row.id


def given_phones(row: Row, sample_rate: int = TIMIT_RATE, duration: float = 0.0) -> list[Interval]:
    path = row.locate(row.alignment)
    try:
        intervals = read_intervals(path, row.tier, alignment_names(row), row.speaker)
        if path.suffix.lower() == ".phn" and intervals and duration and (end := intervals[-1].end):
            # These count samples: TIMIT's own, if the audio has been resampled since, or else the recording's.
            scale = min(1, TIMIT_RATE / sample_rate, key=lambda scale: abs(math.log(end * scale / duration)))
            intervals = [Interval(start * scale, end * scale, label) for start, end, label in intervals]
        return as_phones(path, intervals)
    except InputError as error:
        raise ItemError("bad alignment", str(error)) from None
