"""Write an evaluation's files, and its table for the terminal."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from rich.console import Group
from rich.table import Table
from rich.text import Text

from accent_torch.data.files import write_file
from accent_torch.evaluation.metrics import HEADLINE
from accent_torch.evaluation.results import Prediction, write_predictions


def _percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.1f}%"


def write_report(
    folder: Path, predictions: Sequence[Prediction], metrics: dict[str, Any], settings: dict[str, Any]
) -> None:
    write_predictions(folder / "predictions.csv", predictions, metrics["classes"])
    write_file(folder / "metrics.json", json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["percent"] = _percent
    page = templates.get_template("report.html").render(
        metrics=metrics,
        headline=HEADLINE,
        failed=[prediction for prediction in predictions if prediction.failure],
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    write_file(folder / "report.html", page)


def score_table(metrics: dict[str, Any]) -> Group:
    table = Table("true \\ predicted", box=None, pad_edge=False)
    for heading in [*metrics["classes"], "recall", "F1"]:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for label, counts in zip(metrics["classes"], metrics["confusion"], strict=True):
        table.add_row(
            Text(label), *map(str, counts), _percent(metrics["recall"][label]), _percent(metrics["f1"][label])
        )
    return Group(table, Text(", ".join(f"{name} {_percent(metrics[key])}" for key, name in HEADLINE.items()), "bold"))
