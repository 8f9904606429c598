"""Face landmarks: OpenFace CSV, and `.pts` files with one frame each."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.errors import InputError
from accent_torch.formats.files import read_text, write_csv
from accent_torch.formats.tables import read_table

POINTS = 68
_COORDINATES = [f"{axis}_{point}" for point in range(POINTS) for axis in "xy"]


class Landmarks(NamedTuple):
    """Points in pixels of the upright picture, for the frames that have them. Frames count from 0.

    OpenFace's timestamps are only the frame number over the nominal rate, so numbers are used wherever there are any.
    """

    points: NDArray[np.float32]  # (row, 68, 2)
    keys: NDArray[np.float64]  # (row,), ascending
    by_time: bool

    def at(self, number: int, seconds: float) -> NDArray[np.float32]:
        """The points of one frame, NaN if it has none."""
        key, tolerance = (seconds, 0.008) if self.by_time else (number, 0.5)
        row = np.searchsorted(self.keys, key - tolerance)
        found = row < len(self.keys) and self.keys[row] <= key + tolerance
        return self.points[row] if found else np.full((POINTS, 2), np.nan, np.float32)


def read_landmarks(path: Path) -> Landmarks:
    """Read an OpenFace CSV, a folder of `.pts` files that are numbered by frame from 1 (or 0), or one `.pts` file."""
    if path.is_dir():
        files = sorted(path.glob("*.pts"))
        numbers = [int(digits[-1]) for file in files if (digits := re.findall(r"\d+", file.stem))]
        if not files or len(set(numbers)) != len(files):
            raise InputError(f"{path}: expected .pts files whose names end in their frame numbers, such as 000001.pts.")
        rows = {number - min(1, min(numbers)): _pts(file) for number, file in zip(numbers, files, strict=True)}
        return _landmarks(rows, by_time=False)
    return _landmarks({0: _pts(path)}, by_time=False) if path.suffix.lower() == ".pts" else _openface(path)


def _landmarks(rows: dict, by_time: bool) -> Landmarks:
    keys = sorted(rows)
    return Landmarks(
        np.array([rows[key] for key in keys], np.float32).reshape(-1, POINTS, 2), np.array(keys, float), by_time
    )


def _pts(path: Path) -> NDArray[np.float32]:
    try:
        values = np.array(read_text(path).partition("{")[2].partition("}")[0].replace(",", ".").split(), np.float32)
    except ValueError:
        raise InputError(f"{path}: expected pairs of numbers between braces.") from None
    if len(values) != 2 * POINTS:
        raise InputError(f"{path}: has {len(values) // 2} points; only the {POINTS}-point face scheme can be read.")
    return values - 1  # the format counts pixels from 1


def _openface(path: Path) -> Landmarks:
    frames: dict[float, dict[str, NDArray[np.float32]]] = {}
    by_time, first = False, 1.0
    for line, cells in read_table(path, "x_0", {"frame", "timestamp", "face_id", "success", "x_68", *_COORDINATES}):
        if "x_68" in cells:
            raise InputError(f"{path}, line {line}: more than {POINTS} points; only that face scheme can be read.")
        try:
            by_time = "frame" not in cells
            key = float(cells["timestamp" if by_time else "frame"].replace(",", "."))
            first = min(first, key)
            if "x_0" in cells and cells.get("success", "1").casefold() not in ("0", "0.0", "0,0", "false"):
                points = np.array([cells[name].replace(",", ".") for name in _COORDINATES], np.float32)
                frames.setdefault(key, {})[cells.get("face_id", "")] = points
        except KeyError as error:
            raise InputError(f"{path}, line {line}: no value for {error}.") from None
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
    return _landmarks({key if by_time else key - first: points for key, points in _first_person(frames)}, by_time)


def _first_person(frames: dict[float, dict[str, NDArray[np.float32]]]) -> Iterator[tuple[float, NDArray[np.float32]]]:
    """OpenFace gives a face a new id when it has lost it. Only a face that was seen beside this one is someone else."""
    followed, others = "", set[str]()
    for key in sorted(frames):
        if candidates := [face for face in frames[key] if face not in others]:
            followed = followed if followed in candidates else candidates[0]
            others |= frames[key].keys() - {followed}
            yield key, frames[key][followed]


def write_landmarks(
    path: Path, points: NDArray, seen: NDArray[np.bool_], frame_rate: float, more: Mapping[str, NDArray]
) -> None:
    """(frame, 68, 2) points with OpenFace's columns, and `more` columns after them."""
    header = ["frame", "timestamp", "success", *(f"{axis}_{point}" for axis in "xy" for point in range(POINTS)), *more]
    rows = (
        [n + 1, round(n / frame_rate, 6), int(seen[n]), *own.T.ravel().astype(float).round(2).tolist(), *rest.tolist()]
        for n, (own, rest) in enumerate(zip(points, np.stack(list(more.values()), 1).round(6), strict=True))
    )
    write_csv(path, header, rows)
