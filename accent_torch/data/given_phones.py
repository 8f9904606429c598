"""The phones in a row's own alignment file."""

import math
from pathlib import PurePosixPath

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError, ItemError
from accent_torch.formats.alignments import TIMIT_RATE, Interval, as_phones, choose_part, parts_of, phones_of


def alignment_names(row: Row) -> tuple[str, ...]:
    """What a CTM or MLF file may call this row's recording."""
    return PurePosixPath(row.path.replace("\\", "/")).stem, row.id


def chosen_part(row: Row) -> tuple[str, bool]:
    """The name of the row's tier or utterance, and whether it is the row's own, and not the whole recording's."""
    path, (stem, own) = row.locate(row.alignment), alignment_names(row)
    name = choose_part(path, row.tier, (own, stem), row.speaker, row.channel)
    return name, parts_of(path)[0] == "utterance" and name == own != stem


def given_phones(row: Row, sample_rate: int = TIMIT_RATE, duration: float = 0.0) -> list[Interval]:
    path = row.locate(row.alignment)
    try:
        name, own = chosen_part(row)
        intervals = parts_of(path)[1][name]
        # Kaldi counts a segment's times from its start. Times that outlast the segment can only be the recording's.
        if own and max((i.end for i in intervals), default=0) <= (last := row.end or math.inf) - row.start + 0.05:
            return as_phones(path, [Interval(row.start + a, min(row.start + b, last), c) for a, b, c in intervals])
        scale = 1.0
        if path.suffix.lower() == ".phn" and intervals and duration and (end := intervals[-1].end) > 1e-9:
            # These count samples: TIMIT's own, if the audio has been resampled since, or else the recording's.
            scale = min(1, TIMIT_RATE / sample_rate, key=lambda scale: abs(math.log(end * scale / duration)))
        return phones_of(path, name, scale)
    except (InputError, OSError) as error:
        raise ItemError("bad alignment", str(error)) from None


def take_turns(first: Row, second: Row) -> bool:
    """Whether two rows of one file have alignments that mostly speak at different times."""
    if not (first.alignment and second.alignment and first.media == second.media):
        return False
    spoken = []
    for row in (first, second):
        inside = (i for i in given_phones(row) if i.label and i.start >= row.start and i.end <= (row.end or math.inf))
        spoken.append({tick for start, end, _ in inside for tick in range(round(20 * start), round(20 * end))})
    return len(spoken[0] & spoken[1]) < 0.2 * min(map(len, spoken))
