"""Put a report together, and write an evaluation's files and its table for the terminal."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Group
from rich.table import Table as TerminalTable
from rich.text import Text

from accent_torch.data.manifest import Row
from accent_torch.evaluation.intervals import speaker_of
from accent_torch.evaluation.metrics import HEADLINE, SURE, Scores, measure, missing_classes, other_labels, score
from accent_torch.evaluation.shortcuts import Check
from accent_torch.evaluation.study import Findings
from accent_torch.formats.files import as_json, write_file
from accent_torch.listening import analysis
from accent_torch.listening.answers import Answer
from accent_torch.model.base import Model
from accent_torch.model.predictions import Prediction, write_predictions
from accent_torch.reporting import listeners, papers, phones, scores
from accent_torch.reporting.charts import Series
from accent_torch.reporting.page import Block, Listing, Notice, Section, Table, percent, write_page

PAGE = "report.html"
_LIBRARIES = ("accent-torch", "torch", "torchaudio", "lightning", "numpy", "av", "kornia", "transformers")


@dataclass
class Report:
    model: Model
    rows: Sequence[Row]  # those that trained too
    predictions: Sequence[Prediction]
    choices: Sequence[dict[str, Any]]  # by fold
    findings: Findings
    check: Check
    answers: Sequence[Answer]
    method: str  # how the model came to score these rows
    notes: dict[str, Any]  # for metrics.json and the page
    settings: dict[str, Any]  # for the page only
    config: str
    warnings: list[str] = field(default_factory=list)
    unscored: Sequence[Prediction] = ()  # the rows that only trained or tuned, with their failures

    @cached_property
    def classes(self) -> list[str]:
        return self.model.classes or sorted({row.label for row in self.rows})

    @cached_property
    def _scores(self) -> Scores:
        return score(self._known, self.classes)

    @cached_property
    def _known(self) -> list[Prediction]:
        """Those with a label that the model has."""
        return [prediction for prediction in self.predictions if prediction.row.label in self.classes]

    @cached_property
    def _comparison(self) -> analysis.Comparison:
        return analysis.compare(self.answers, self.findings.excerpts)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        metrics = measure(self.predictions, self.classes, self.unscored, self._scores)
        metrics |= self.notes | {"chosen": list(self.choices)}
        metrics["shortcuts"] = {shortcut.cue: shortcut.uar.value for shortcut in self.check.shortcuts}
        if self.answers:
            metrics["listening"] = {judge.name: judge.uar.value for judge in self._comparison.judges}
            metrics["simulated_listeners"] = len({answer.listener for answer in self.answers if answer.simulated})
        missing = missing_classes(self._known, self.classes) if self._known else []
        if others := other_labels(self.predictions, self.classes):
            count, sure = (sum(getattr(own, name) for own in others.values()) for name in ("recordings", "sure"))
            metrics["sure_about_other_labels"] = sure / count
            listed = ", ".join(islice(others, 10)) + ", ..." * (len(others) > 10)
            missing.append(
                f"{count} recordings are in no score, since the model lacks their labels ({listed}). "
                f"It gave {sure} of them ({percent(sure / count)}) a probability of {SURE} or more."
            )
        return metrics | {"warnings": [*missing, *self.warnings, *(s.warning for s in self.check.shortcuts if s.near)]}

    def write(self, folder: Path) -> None:
        write_predictions(folder / "predictions.csv", self.predictions, self.classes)
        write_file(folder / "metrics.json", as_json(self.metrics))
        scored = [prediction for prediction in self._known if not prediction.failure]
        top: list[Block] = [*map(Notice, self.metrics["warnings"])]
        lost = sum(bool(p.failure) for p in self.unscored)
        top.append(
            f"The recipe is {self.settings['recipe']}. {len(scored)} recordings of "
            f"{len({speaker_of(p.row) for p in scored})} speakers were scored, and {self.metrics['failed']} failed"
            + f", {lost} of them among those to fit and tune on" * bool(lost)
            + f". {self.method}"
        )
        top += [scores.headline(self._scores), *scores.shortcuts_in_brief(self.check)] if scored else []
        sections = self._results(scored) if scored else []
        if others := other_labels(self.predictions, self.classes):
            header = ["label", "recordings", "answered", f"with p of {SURE} or more", "most often taken for"]
            table = [[label, *own] for label, own in others.items()]
            caption = "Every answer is wrong here, so a good model is seldom sure."
            sections.append(Section("Labels that the model lacks", [Table("other-labels", caption, header, table)]))
        sections += [scores.corpus(self.rows, [*self.predictions, *self.unscored], self.classes), self._reproduction()]
        write_page(folder / PAGE, f"accent-torch report on {self.settings['manifest'].name}", top, sections)

    def _results(self, scored: Sequence[Prediction]) -> list[Section]:
        (tally, systems, excerpts, streams), classes = self.findings, self.classes
        curve = tally.curve(classes) if tally else []
        sections = [scores.by_class(scored, self._scores, curve[0].recall if curve else None)]
        sections.append(scores.shortcuts(self.check, self._scores))
        if streams:
            sections.append(scores.by_stream(streams, self._known, classes))
        elif (head := self.model.streams[0].head).paper == "visual":
            if systems:
                sections += papers.visual_paper(systems, classes)
            elif self.choices:
                sections.append(
                    papers.descriptors({head.describe()["descriptor"].upper(): (self._scores, self.choices)})
                )
        elif systems:
            sections += papers.audio_paper(systems, classes)
        if tally:
            sections.append(phones.amount_of_speech(curve, classes, self._listeners_point()))
            sections.append(phones.telling_phones(list(tally.contrasts()), classes))
        if self.answers:
            sections.append(listeners.listeners(self.answers, excerpts, self._comparison))
        return [*sections, scores.by_speaker(scored, classes), scores.calibration(scored)]

    def _listeners_point(self) -> Series | None:
        if not self.answers:
            return None
        seconds = fmean(answer.segment.seconds for answer in self.answers)
        name = listeners.named("listeners (with pauses)", self.answers)
        return Series(name, [seconds], [analysis.judge("", self.answers).uar.value or 0])

    def _reproduction(self) -> Section:
        versions = {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
        rows = [[name, str(value)] for name, value in (self.notes | self.settings | versions).items()]
        recipe = [{"frontend": one.frontend.describe(), "head": one.head.describe()} for one in self.model.streams]
        blocks: list[Block] = [
            Table("settings", "What reproduces this report.", ["setting", "value"], rows),
            Listing("The recipe", json.dumps(recipe, indent=2, ensure_ascii=False)),
            Listing("Every setting, as a file for --config", self.config),
        ]
        return Section("Settings", blocks)


def score_table(metrics: dict[str, Any]) -> Group:
    """To fit a terminal, many classes are numbered, and very many go without their confusion matrix."""
    classes = metrics["classes"]
    numbered, columns = sum(len(label) + 2 for label in classes) > 44, len(classes) * (len(classes) <= 12)
    headings = [str(number + 1) for number in range(len(classes))] if numbered else classes
    table = TerminalTable("true \\ predicted", box=None, pad_edge=False)
    for heading in [*headings[:columns], "recall", "F1"]:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for heading, label, counts in zip(headings, classes, metrics["confusion"], strict=True):
        name = Text(f"{heading} {label}" if numbered else label)
        table.add_row(name, *map(str, counts[:columns]), *(percent(metrics[key][label]) for key in ("recall", "f1")))
    return Group(table, Text(", ".join(f"{name} {percent(metrics[key])}" for key, name in HEADLINE.items()), "bold"))
