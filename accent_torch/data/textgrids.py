"""Write TextGrids that Praat opens."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from praatio import textgrid

from accent_torch.data.alignments import Interval
from accent_torch.data.files import replacing


def write_textgrid(path: Path, tiers: Mapping[str, Sequence[Interval]], duration: float) -> None:
    """Interval tiers from 0 to `duration`, with the gaps filled by empty intervals."""
    grid = textgrid.Textgrid(0, duration)
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, [tuple(interval) for interval in intervals], 0, duration))
    with replacing(path) as temporary:
        grid.save(str(temporary), "long_textgrid", includeBlankSpaces=True)
