"""Charts as SVG. Users' labels are drawn as plain text, by the browser's fonts."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from accent_torch.evaluation.intervals import Estimate
from accent_torch.evaluation.metrics import Bin

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072b2", "#e68200", "#009e73", "#cc79a7", "#56b4e9", "#b03a00", "#8c8c00", "#6a3d9a", "#777777")
_MAX_LEGEND = 15
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # the same numbers give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e3e7eb",
    "legend.frameon": False,
}


class Series(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]
    main: bool = False


def text(label: str) -> str:
    """Short enough to draw, and without the characters that XML forbids."""
    label = re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", label)
    return label if len(label) <= 36 else f"{label[:22]}…{label[-13:]}"


@contextmanager
def canvas(width: float, height: float, dpi: int = 100) -> Iterator[Figure]:
    """`dpi` is the resolution of any pictures in it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width, height), dpi)


def svg(figure: Figure) -> str:
    figure.savefig(content := io.StringIO(), format="svg", metadata={"Date": None}, bbox_inches="tight")
    return content.getvalue()


def _guessing(axes: Axes, chance: float, upright: bool = False) -> Any:
    return (axes.axvline if upright else axes.axhline)(chance, color="#777777", linestyle=":", linewidth=1.2)


def lines(
    series: Sequence[Series],
    x_name: str,
    y_name: str,
    *,
    chance: float | None = None,
    ticks: Sequence[tuple[float, str]] = (),
    log: bool = False,
    joined: bool = True,
    marked: bool = True,
    limits: tuple[float, float] = (0, 1),
    width: float = 7.0,
) -> str:
    """Fractions against `x`. A `main` series is drawn in black."""
    with canvas(width, 3.4) as figure:
        axes, handles = figure.subplots(), []
        for one, colour, marker, dashes in zip(series, cycle(COLOURS), cycle("os^Dv<>"), _dashes(), strict=False):
            style = {"color": "black", "linewidth": 2.4} if one.main else {"color": colour, "linewidth": 1.4}
            style |= {"marker": marker * marked, "markersize": 4.5, "linestyle": ("-" if one.main else dashes) * joined}
            handles.append((axes.plot(one.x, one.y, clip_on=False, **style)[0], text(one.name)))  # type: ignore[arg-type]
        handles = (
            handles if len(handles) <= _MAX_LEGEND else [h for h, s in zip(handles, series, strict=True) if s.main]
        )
        if chance is not None:
            handles.append((_guessing(axes, chance), "guessing"))
        axes.set(xlabel=x_name, ylabel=y_name, ylim=limits, xscale="log" if log else "linear")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        if ticks:
            axes.set_xticks([x for x, _ in ticks], [text(name) for _, name in ticks], size=7.5 if ticks[15:] else 10)
        axes.grid()
        if handles:
            axes.legend(*zip(*handles, strict=True), loc="upper left", bbox_to_anchor=(1.01, 1))
        return svg(figure)


def _dashes() -> Iterator[str]:
    return (dashes for dashes in cycle(("-", "--", "-.")) for _ in COLOURS)


def bars(names: Sequence[str], estimates: Sequence[Estimate], x_name: str, chance: float) -> str:
    """The first bar stands out, and whiskers show the intervals."""
    with canvas(6, 0.4 * len(names) + 0.3) as figure:
        axes, places = figure.subplots(), range(len(names))
        axes.barh(places, [e.value or 0 for e in estimates], 0.6, color=[COLOURS[0], *["#aab4be"] * (len(names) - 1)])
        axes.hlines(places, [e.low or 0 for e in estimates], [e.high or 0 for e in estimates], color="black")
        for place, estimate in enumerate(estimates):
            axes.text(1.02, place, f"{estimate.value or 0:.1%}", va="center")
        _guessing(axes, chance, upright=True)
        axes.set_yticks(places, list(map(text, names)))
        axes.set(xlim=(0, 1), xlabel=f"{x_name} (dotted: guessing)", ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        return svg(figure)


def confusion(counts: Sequence[Sequence[int]], classes: Sequence[str]) -> str:
    """Shaded by the share of each true class."""
    matrix, side = np.array(counts), min(1.2 + 0.45 * len(classes), 8)
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    with canvas(side, side) as figure:
        axes, names = figure.subplots(), list(map(text, classes))
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        for (true, said), count in np.ndenumerate(matrix) if len(classes) <= 20 else ():
            if count:
                colour = "white" if shares[true, said] > 0.55 else "black"
                axes.text(said, true, str(count), ha="center", va="center", color=colour, in_layout=False)
        if len(classes) <= 50:
            axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="true")
        return svg(figure)


def reliability(bins: Sequence[Bin]) -> str:
    """Each point is labelled with its number of decisions."""
    with canvas(3.6, 3.4) as figure:
        axes, counts = figure.subplots(), np.array([b.decisions for b in bins])
        axes.plot([0, 1], [0, 1], color="#777777", linestyle=":")
        x, y = [b.confidence for b in bins], [b.accuracy for b in bins]
        axes.scatter(x, y, 15 + 200 * counts / counts.sum(), COLOURS[0], clip_on=False)
        for b in bins:
            axes.annotate(f"n={b.decisions}", b[3:], (8, 2), textcoords="offset points", size=8)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="probability given to the answer", ylabel="answers that were right")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, 0))
        return svg(figure)
