"""The tables and figures of the two papers that compare systems, with the published figures beside them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from accent_torch.evaluation.metrics import Scores, score
from accent_torch.evaluation.papers import ANDOSL, MOBIO
from accent_torch.evaluation.segments import merged
from accent_torch.evaluation.study import System
from accent_torch.reporting import charts
from accent_torch.reporting.charts import Series
from accent_torch.reporting.page import Block, Figure, Notice, Section, Share, Table

Choices = Sequence[Mapping[str, Any]]


def _published(name: str, corpus: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    caption = (
        f"For comparison, the paper's own figures on {corpus}. They were not measured with accent-torch, whose authors "
        f"have not had {corpus}, and they compare with the above only if this corpus is {corpus}."
    )
    cells = [[Share(round(cell / 100, 3)) if isinstance(cell, float) else cell for cell in row] for row in rows]
    return Table(name, caption, header, cells)


def _problems(systems: Sequence[System]) -> list[Block]:
    return [Notice(f'A system "{s.variant.name}" could not be fitted. {s.problem}') for s in systems if s.problem]


def descriptors(results: Mapping[str, tuple[Scores, Choices]]) -> Section:
    """The visual paper's Table 2 and Figure 2, from each descriptor's scores and what its folds chose."""
    classes, rows, series = list(next(iter(results.values()))[0].f1), [], []
    for name, (scores, choices) in results.items():
        words = sorted(choice["words"] for choice in choices)
        span = str(words[0]) if words[0] == words[-1] else f"{words[0]} to {words[-1]}"
        rows.append([name, span, *(Share(f1.value or 0) for f1 in scores.f1.values()), *scores[1::-1], scores.accuracy])
        tried = defaultdict(list)
        for choice in choices:
            for size, f1 in choice["validation_mean_f1"].items():
                tried[int(size)].append(f1)
        series.append(Series(name, list(tried), [fmean(values) for values in tried.values()]))
    header = ["descriptor", "visual words", *(f"F1 {label}" for label in classes), "mean F1", "UAR", "accuracy"]
    caption = "Scores on the test speakers, as in the visual paper's Table 2."
    if len(results) == 1:
        caption += " The command `accent-torch paper visual` sets all five descriptors side by side."
    ticks = [(size, str(size)) for size in sorted({size for one in series for size in one.x})]
    numbers = Table(
        "vocabulary-size",
        "Mean F1 on the validation speakers against the size of the vocabulary, as in the paper's Figure 2, averaged "
        "over the folds. Each point is the best of a grid of SVM settings, so it flatters; the table does not.",
        ["descriptor", "visual words", "validation mean F1"],
        [[one.name, *point] for one in series for point in zip(one.x, one.y, strict=True)],
    )
    chart = charts.lines(series, "visual words", "validation mean F1", ticks=ticks, log=True, width=5.5)
    return Section("Descriptors", [Table("descriptors", caption, header, rows), Figure(chart, numbers)])


def visual_paper(systems: Sequence[System], classes: Sequence[str]) -> list[Section]:
    fitted = [system for system in systems if system.trials]
    results = {s.variant.name: (score(s.predictions, classes), [t.chosen for t in s.trials]) for s in fitted}
    section = descriptors(results)
    header = ["descriptor", "visual words", "F1 native", "F1 non-native", "mean F1", "UAR", "accuracy"]
    published = _published("published-mobio", "MOBIO", header, [[name.upper(), *row] for name, row in MOBIO.items()])
    section.blocks += [*_problems(systems), published]
    return [section]


def _single_segments(system: System, classes: Sequence[str]) -> Share | None:
    tally = merged(trial.tally for trial in system.trials)
    return Share(tally.curve(classes)[0].uar) if tally else None


def audio_paper(systems: Sequence[System], classes: Sequence[str]) -> list[Section]:
    """The audio paper's Table 1, with its F0 and HMM systems, and its Figure 2."""
    rows, sizes = [], []
    for system in (system for system in systems if system.trials):
        scores, name, trials = score(system.predictions, classes), system.variant.name, system.trials
        single = _single_segments(system, classes)
        if system.variant.sizing:
            features = fmean(size for trial in trials for size in trial.chosen["features_per_phone"].values() or [0])
            sizes.append((name, features, scores.uar, single))
            continue
        given, speakers = fmean(trial.given for trial in trials), round(fmean(trial.speakers for trial in trials))
        segmentation = "given" if given == 1 else f"{given:.0%} given" if given else "automatic"
        recalls = [None if recall.value is None else Share(recall.value) for recall in scores.recall.values()]
        rows.append([name, speakers, segmentation, *recalls, scores.uar, single])
    header = ["system", "training speakers", "segmentation"]
    caption = (
        "Recall for each accent, as in the audio paper's Table 1, with the F0 and HMM systems of its sections 5.1 and "
        "5.2. All are scored on the same speakers."
    )
    compared = Section(
        "The paper's systems",
        [
            Table("systems", caption, [*header, *classes, "average (UAR)", "single phones right"], rows),
            *_problems(systems),
            _published("published-andosl", "ANDOSL", [*header, "AuE", "LA", "SV", "average"], ANDOSL),
            "The paper also reports 49.4% on single segments for its first system and, with F0, 84.7% on 8.1 s of "
            "speech and 88.1% on about 40 s, against 87.4% for its listeners on up to 6 s.",
        ],
    )
    table = Table(
        "feature-sets",
        "Each phone keeps the fewest features that reach a share of its best single-segment accuracy on held-back "
        "training speakers, or all that pass the screening.",
        ["share of the best", "mean features for a phone", "UAR", "single phones right"],
        sizes,
    )
    x = [features for _, features, _, _ in sizes]
    series = [
        Series("single phones", x, [single or 0 for *_, single in sizes]),
        Series("whole recordings", x, [uar.value or 0 for _, _, uar, _ in sizes], main=True),
    ]
    chart = charts.lines(series, "mean number of features for a phone", "UAR", chance=1 / len(classes), width=5.5)
    caption = "UAR against the size of the feature sets, as in the audio paper's Figure 2."
    figure = Figure(chart, Table("feature-set-size", caption, table.header, sizes))
    return [compared, Section("Feature-set size", [table, figure])]
