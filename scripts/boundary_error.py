"""Score TextGrids against TIMIT's own phone boundaries.

    accent-torch manifest timit TIMIT --out timit.csv
    accent-torch align --data.manifest timit.csv --out aligned
    python scripts/boundary_error.py timit.csv aligned

TIMIT's phones are folded to ARPAbet, with closures joined to their releases. The two phone sequences are matched by
edit distance, and the start and end of every phone that matches are scored.
"""

import sys
from pathlib import Path

import numpy as np

from accent_torch.alignment.outputs import textgrid_names
from accent_torch.data.manifest import read_manifest
from accent_torch.formats.alignments import Interval, as_phones, read_intervals

FOLDS = {"AX": "AH", "AXR": "ER", "IX": "IH", "UX": "UW", "EL": "L", "EM": "M", "EN": "N", "ENG": "NG", "NX": "N"}
FOLDS |= {"HV": "HH", "DX": "T", "Q": ""}


def spoken(path: Path) -> list[Interval]:
    folded = [i._replace(label=FOLDS.get(i.label, i.label)) for i in as_phones(path, read_intervals(path))]
    return [interval for interval in folded if interval.label]


def errors(reference: list[Interval], found: list[Interval]) -> list[float]:
    """Signed errors in milliseconds, start then end, of each matching phone."""
    cost = np.add.outer(np.arange(len(reference) + 1), np.arange(len(found) + 1))
    for i, j in np.ndindex(len(reference), len(found)):
        differs = reference[i].label != found[j].label
        cost[i + 1, j + 1] = min(cost[i, j] + differs, cost[i, j + 1] + 1, cost[i + 1, j] + 1)
    result, i, j = [], len(reference), len(found)
    while i and j:
        a, b = reference[i - 1], found[j - 1]
        if cost[i, j] == cost[i - 1, j - 1] + (a.label != b.label):
            result += [1000 * (b.start - a.start), 1000 * (b.end - a.end)] * (a.label == b.label)
            i, j = i - 1, j - 1
        elif cost[i, j] == cost[i - 1, j] + 1:
            i -= 1
        else:
            j -= 1
    return result


def main(manifest: Path, folder: Path) -> None:
    rows = read_manifest(manifest)
    grids = [folder / name for name in textgrid_names(rows)]
    pairs = [(row.locate(row.alignment), grid) for row, grid in zip(rows, grids, strict=True) if grid.exists()]
    found = np.abs([error for pair in pairs for error in errors(*map(spoken, pair))])
    print(f"mean {found.mean():.1f} ms, median {np.median(found):.1f} ms, {np.mean(found <= 20):.1%} within 20 ms")
    print(f"{len(found)} boundaries; {len(rows) - len(pairs)} of {len(rows)} sentences failed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
