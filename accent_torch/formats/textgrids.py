"""Write TextGrids that Praat opens."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from praatio import textgrid

from accent_torch.formats.alignments import Interval
from accent_torch.formats.files import replacing


def write_textgrid(path: Path, tiers: Mapping[str, Sequence[Interval]], duration: float) -> None:
    """Interval tiers from 0 to `duration`, with the gaps filled by empty intervals.

    Rounded times may overlap a little, which Praat does not allow, so an interval starts when the one before has ended.
    """
    grid = textgrid.Textgrid(0, duration)
    for name, intervals in tiers.items():
        apart, reached = [], 0.0
        for start, end, label in intervals:
            if end > (start := max(start, reached)):
                apart.append((start, reached := end, label))
        grid.addTier(textgrid.IntervalTier(name, apart, 0, duration))
    with replacing(path) as temporary:
        grid.save(str(temporary), "long_textgrid", includeBlankSpaces=True)
