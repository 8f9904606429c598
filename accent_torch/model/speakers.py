"""One decision for each speaker, from all of their recordings."""

from collections import defaultdict
from collections.abc import Sequence

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError


def by_speaker(rows: Sequence[Row]) -> dict[str, list[int]]:
    """The indices of each speaker's rows."""
    groups: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if not row.speaker:
            raise InputError(f'{row.place}: --by speaker needs a manifest in which every row has a "speaker".')
        groups[row.speaker].append(index)
    return groups
