"""Show what the lip reader saw: the six stages of the visual paper's Figure 1, and the tracked mouth over time."""

import tempfile
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.path import Path as Outline

from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, ItemError
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures
from accent_torch.ops.mouth_roi import BOX, LIPS, MESH, POINTS, RIGID
from accent_torch.ops.warp import piecewise_affine_map, sample
from accent_torch.reporting import charts
from accent_torch.reporting.page import Figure, Notice, Section, Table

_STRIP, _STRIP_COLUMNS = 16, 8
_FACE = 200  # the side of the frontal lower face, which is also its width from ear to ear
_MOUTH_AT = np.array([100, 115])
_POINT, _BASE, _LOST = "#ffd000", "#1f6fff", "#c22020"
_GREY = {"cmap": "gray", "vmin": 16, "vmax": 235}


class Shot(NamedTuple):
    """One frame. Without a usable mouth it has only its picture."""

    seconds: float
    luma: np.ndarray
    roi: np.ndarray | None
    points: torch.Tensor | None  # (1, point, dim), in pixels of `luma`


def explain_lips(frontend: MouthFeatures, workspace: Workspace, row: Row) -> Section:
    """A clip that fails still shows its frames, since they tell why."""
    section = Section("From the lips")
    columns = ["roi", "landmarks"]
    (result,) = (extracted := workspace.extract(frontend, [row], columns, "Tracking")).results
    if isinstance(result, Failure) and result.reason.startswith("decoder"):  # it would hang or crash here too
        return section
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(result, Failure):  # the frames that were usable, which must stay out of the user's store
            vars(unchecked := copy(frontend))["check"] = lambda features, state: None
            extracted = replace(workspace, root=Path(folder)).extract(unchecked, [row], columns, "Tracking")
        found = next(map(extracted.store.entry, extracted.keys().values()), {"frame_time": np.zeros(0)})
    try:
        times = [seconds for piece in frontend.reader()(row) for seconds in piece.times.tolist()]
    except (ItemError, OSError, ValueError):
        return section
    usable = {seconds: number for number, seconds in enumerate(found["frame_time"].tolist())}
    changes = np.abs(np.diff(found["roi"].astype(np.float32), axis=0)).mean((1, 2)) if usable else np.zeros(0)
    spread = [times[round(place)] for place in np.linspace(0, len(times) - 1, _STRIP)]
    wanted, typical = sorted(set(spread)), None
    if len(usable) > 1:
        worst, typical = float(found["frame_time"][changes.argmax() + 1]), list(usable)[len(usable) // 2]
        wanted[int(np.abs(np.array(wanted) - worst).argmin())] = worst
    shots = {shot.seconds: shot for shot in _shots(frontend, row, {*wanted, typical}, usable, found)}

    lost = len(times) - len(usable)
    if isinstance(result, Failure):
        section.blocks.append(
            f"This clip failed with: {result}. The mouth is usable in {len(usable)} of its {len(times)} frames."
        )
    elif lost:
        section.blocks.append(Notice(f"{lost} of {len(times)} frames have no usable mouth, and were left out."))
    else:
        section.blocks.append(f"The mouth is usable in all {len(times)} frames.")
    if typical is not None and shots[typical].points is not None:
        section.blocks.append(_stages(frontend, shots[typical]))
    section.blocks.append(_strip(frontend, [shots[seconds] for seconds in wanted]))
    if usable:
        section.blocks.append(_movement(times, dict(zip(list(usable)[1:], changes.tolist(), strict=True)), usable))
    return section


def _shots(
    frontend: MouthFeatures, row: Row, wanted: set[float | None], usable: dict[float, int], found: dict[str, Any]
) -> Iterator[Shot]:
    for piece in frontend.reader()(row):
        for luma, seconds in zip(piece.luma, piece.times.tolist(), strict=True):
            if seconds in wanted:
                roi = points = None
                if seconds in usable:
                    roi, source = found["roi"][usable[seconds]], found["landmarks"][usable[seconds]]
                    if len(source):
                        scale = np.array([*piece.scale, piece.scale[0]], np.float32)[: source.shape[1]]
                        points = torch.from_numpy((source + 0.5) * scale - 0.5)[None].to(frontend.device)
                yield Shot(seconds, luma.copy(), roi, points)


def _show_face(axes: Axes, luma: np.ndarray, tracked: np.ndarray | None) -> None:
    """The picture around the points. Beyond its edge is black, so a face that leaves it stays in the middle."""
    from torchvision.transforms.v2.functional import crop  # slow to import, and sound needs none of it

    left, top, (bottom, right) = 0, 0, luma.shape
    if tracked is not None:
        centre, reach = (
            (tracked.min(0) + tracked.max(0)) / 2,
            min(0.62 * np.ptp(tracked, axis=0).max(), max(luma.shape)),
        )
        (left, top), (right, bottom) = (centre - reach).astype(int), (centre + reach).astype(int) + 1
    part = crop(torch.tensor(luma[None]), top, left, bottom - top, right - left)[0].numpy()
    extent = left - 0.5, left + part.shape[1] - 0.5, top + part.shape[0] - 0.5, top - 0.5
    axes.imshow(part, extent=extent, **_GREY)  # type: ignore[arg-type]
    axes.set_autoscale_on(False)


def _clockwise(triangles: np.ndarray) -> np.ndarray:
    """Triangles that wind opposite ways would cancel where they overlap."""
    backwards = np.linalg.det(triangles[:, 1:] - triangles[:, :1]) < 0
    return np.where(backwards[:, None, None], triangles[:, ::-1], triangles)


def _stages(frontend: MouthFeatures, shot: Shot) -> Figure:
    assert shot.points is not None and shot.roi is not None
    source, frontal, width = frontend.roi.meshes(shot.points)
    target = frontal + frontal.new_tensor(_MOUTH_AT)
    triangles = frontend.roi.triangles[(frontend.roi.triangles < MESH).all(1)]  # without the corners that close it
    maps = piecewise_affine_map(source, target, triangles, (_FACE, _FACE))
    warped = sample(torch.from_numpy(shot.luma).to(maps.device)[None, None], maps, width / _FACE)[0, 0].cpu().numpy()
    tracked, posed, mesh = source[0].cpu().numpy(), target[0].cpu().numpy(), triangles.cpu().numpy()
    base = np.array([point in RIGID for point in list(POINTS)[:MESH]])
    titles = [
        "tracked points",
        "pose-free points",
        "mesh on the picture",
        "pose-free mesh",
        "warped face, mouth box",
        "mouth ROI",
    ]
    with charts.canvas(9, 6.4) as figure:
        a, b, c, d, e, f = panels = figure.subplots(2, 3, gridspec_kw={"wspace": 0.06, "hspace": 0.14}).ravel()
        for axes, letter, title in zip(panels, "abcdef", titles, strict=True):
            axes.set_axis_off()
            axes.set_anchor("N")
            axes.set_title(f"({letter}) {title}", size=10, y=1)
        for axes in (a, c):
            _show_face(axes, shot.luma, tracked)
        a.scatter(*tracked.T, 8, _POINT)
        b.scatter(*posed.T, 14, np.where(base, _BASE, "#444444"))
        c.triplot(*tracked.T, mesh, color=_POINT, linewidth=0.6)
        d.triplot(*posed.T, mesh, color="#444444", linewidth=0.6)
        e.imshow(warped, **_GREY).set_clip_path(
            Outline.make_compound_path_from_polys(_clockwise(posed[mesh])), e.transData
        )
        e.add_patch(Rectangle(_MOUTH_AT - np.array(BOX[::-1]) / 2, *BOX[::-1], fill=False, color=_LOST))
        for axes in (b, d, e):
            axes.set(xlim=(-10, _FACE + 10), ylim=(_FACE + 10, -10), aspect=1)
        f.imshow(shot.roi, cmap="gray", vmin=0, vmax=255, interpolation="none")
        chart = charts.svg(figure)
    caption = (
        f"From the frame at {shot.seconds:.2f} s to the mouth region of interest (ROI), as in the visual paper's "
        "Figure 1. Blue points, with others around the eyes, give the head's pose. The model reads the change from "
        "each ROI to the next."
    )
    rows = [[number, *pair] for number, pair in zip(POINTS, np.hstack([tracked, posed]).tolist(), strict=False)]
    return Figure(chart, Table("stages", caption, ["point", "x", "y", "pose-free x", "pose-free y"], rows))


def _strip(frontend: MouthFeatures, shots: Sequence[Shot]) -> Figure:
    bands = -(-len(shots) // _STRIP_COLUMNS)
    with charts.canvas(11, 3 * bands, dpi=90) as figure:
        grid = figure.add_gridspec(bands, _STRIP_COLUMNS, wspace=0.04, hspace=0.16)
        for number, shot in enumerate(shots):
            cells = grid[number].subgridspec(2, 1, hspace=0)
            above, below = figure.add_subplot(cells[0]), figure.add_subplot(cells[1])
            tracked = None if shot.points is None else frontend.roi.meshes(shot.points)[0][0].cpu().numpy()
            _show_face(above, shot.luma, tracked)
            if tracked is not None:
                above.scatter(tracked[: len(LIPS), 0], tracked[: len(LIPS), 1], 2, _POINT, linewidths=0)
            above.set_title(f"{shot.seconds:.2f} s", size=10, y=1, color=_LOST if shot.roi is None else "black")
            if shot.roi is None:
                below.text(0.5, 0.5, "no usable\nmouth", color=_LOST, ha="center", va="center")
            else:
                below.imshow(shot.roi, cmap="gray", vmin=0, vmax=255, interpolation="none")
            for axes in (above, below):
                axes.set_axis_off()
        chart = charts.svg(figure)
    caption = (
        "Frames from across the clip, with the one that changes most. Under each is its ROI, in which the mouth should "
        "stay centred, level and of one size."
    )
    rows = [[shot.seconds, shot.roi is not None] for shot in shots]
    return Figure(chart, Table("mouth-strip", caption, ["seconds", "usable"], rows))


def _movement(times: Sequence[float], changes: dict[float, float], usable: dict[float, int]) -> Figure:
    with charts.canvas(8, 1.8) as figure:
        axes = figure.subplots()
        axes.plot(times, [changes.get(seconds, np.nan) for seconds in times], color=charts.COLOURS[0])
        lost = [seconds for seconds in times if seconds not in usable]
        axes.vlines(lost, 0, 1, color=_LOST, alpha=0.5, transform=axes.get_xaxis_transform(), rasterized=True)
        axes.set(xlabel="seconds", ylabel="grey levels", ylim=(0, None))
        chart = charts.svg(figure)
    caption = (
        "The mean change of the ROI from frame to frame. Speech moves it up and down, and a spike far above the rest "
        "is usually a jump of the tracker. Frames without a usable mouth are marked in red."
    )
    rows = [[seconds, seconds in usable, changes.get(seconds)] for seconds in times]
    return Figure(chart, Table("mouth-movement", caption, ["seconds", "usable", "change"], rows))
