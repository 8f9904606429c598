"""The sections of a report that every model gets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, mode

from accent_torch.data.manifest import Row
from accent_torch.evaluation.intervals import DRAWS, speaker_of
from accent_torch.evaluation.metrics import Scores, calibration_error, reliability, score
from accent_torch.evaluation.shortcuts import CUES, Check
from accent_torch.model.predictions import Prediction
from accent_torch.reporting import charts
from accent_torch.reporting.page import Figure, Section, Share, Table, percent

_MAX_GENDERS = 8


def _grouped(predictions: Iterable[Prediction], key: Callable[[Row], str]) -> dict[str, list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction.row)].append(prediction)
    return dict(sorted(groups.items()))


def _speakers(rows: Iterable[Row]) -> int:
    return len(set(map(speaker_of, rows)))


def headline(scores: Scores) -> Table:
    intervals = (
        f"Brackets hold 95% intervals from {DRAWS} resamplings of the scored speakers; with few speakers, or a score "
        "near 100%, they come out too narrow."
        if scores.uar.low is not None
        else "There are too few speakers of each class for intervals."
    )
    caption = (
        "UAR (unweighted average recall) is the mean over the classes of the share of their recordings that the model "
        f"gets right. {intervals}"
    )
    row = [scores.uar, scores.mean_f1, scores.accuracy, Share(scores.chance)]
    return Table("scores", caption, ["UAR", "mean F1", "accuracy", "UAR of guessing"], [row])


def by_class(scored: Sequence[Prediction], scores: Scores, single: Sequence[float] | None) -> Section:
    """`single` is each class's recall on single segments, if the model scores those."""
    classes, groups = list(scores.recall), _grouped(scored, lambda row: row.label)
    header = ["class", "speakers", "recordings", "recall", "F1"]
    rows: list[list[object]] = [
        [label, _speakers(p.row for p in groups[label]), len(groups[label]), scores.recall[label], scores.f1[label]]
        for label in groups
    ]
    rows.append(["average", "", "", scores.uar, scores.mean_f1])
    caption = "Recall is the share of a class's recordings that were given that class."
    if single is not None:
        header.append("single phones right")
        recalls = [single[classes.index(label)] for label in groups]
        for row, recall in zip(rows, [*recalls, fmean(recalls)], strict=True):
            row.append(Share(recall))
        caption += " The last column decides from one phone at a time; a recording's decision adds up all its phones."
    counts = Table(
        "confusion",
        "Confusion matrix: the number of recordings, shaded by their share of the true class.",
        ["true \\ predicted", *classes],
        [[label, *row] for label, row in zip(classes, scores.confusion, strict=True)],
    )
    matrix = Figure(charts.confusion(scores.confusion, classes), counts)
    return Section("Classes", [Table("classes", caption, header, rows), matrix])


def by_stream(streams: Sequence[Sequence[Prediction]], fused: Sequence[Prediction], classes: Sequence[str]) -> Section:
    found = [score(predictions, classes) for predictions in (*streams, fused)]
    names = ("sound alone", "lips alone", "both")
    rows = [[name, sum(map(sum, s.confusion)), s.uar, s.accuracy] for name, s in zip(names, found, strict=True)]
    caption = "Each part of the fused model. The results on phones and beside listeners are of the sound alone."
    return Section("Sound and lips", [Table("streams", caption, ["from", "recordings", "UAR", "accuracy"], rows)])


def shortcuts_in_brief(check: Check) -> list[str]:
    if found := [f"{CUES[s.cue]} ({percent(s.uar.value)})" for s in check.shortcuts if s.above_chance]:
        return [f"Without any pronunciation, the class can be told better than by guessing from {', '.join(found)}."]
    return ["Duration, background noise and format are not clearly better than guessing."] * bool(check.shortcuts)


def shortcuts(check: Check, scores: Scores) -> Section:
    if not check.shortcuts:
        return Section("Shortcuts", [f"The check for shortcuts was not made. {check.method}"])
    introduction = (
        "A good score can be an accident of how the classes were recorded. These linear classifiers know nothing of "
        "pronunciation: each sees only a recording's length, the spectrum of its quietest moments, or its container, "
        f"codecs, rates and picture size. {check.method}"
    )
    numbers = Table(
        "shortcuts",
        "What each cue scores by itself.",
        ["cue", "UAR", "the model's UAR on the same recordings", "recordings"],
        [[s.cue, s.uar, s.model, s.recordings] for s in check.shortcuts],
    )
    names = ["the model", *(f"{s.cue} alone" for s in check.shortcuts)]
    chart = charts.bars(names, [scores.uar, *(s.uar for s in check.shortcuts)], "UAR", scores.chance)
    verdicts = [
        "A cue that beats guessing is there to be learnt, though the model need not have learnt it. There is a warning "
        "at the top if one has half of the model's lead over guessing, or more."
    ]
    if missing := [cue for cue in CUES if cue not in {s.cue for s in check.shortcuts}]:
        verdicts.append(f"These recordings give nothing to measure for: {', '.join(missing)}.")
    return Section("Shortcuts", [introduction, Figure(chart, numbers), " ".join(verdicts)])


def by_speaker(scored: Sequence[Prediction], classes: Sequence[str]) -> Section:
    section = Section("Speakers")
    # As in the splits, "f" and "female" are one gender.
    if 1 < len(genders := _grouped(scored, lambda row: row.gender[:1])) <= _MAX_GENDERS:
        found = [(own, score(own, classes)) for own in genders.values()]
        header = ["gender", "speakers", "recordings", "UAR", "accuracy"]
        by_gender = [
            [mode(p.row.gender for p in own) or "not given", _speakers(p.row for p in own), len(own), s.uar, s.accuracy]
            for own, s in found
        ]
        section.blocks.append(Table("genders", "Scores by gender.", header, by_gender))
    rows = []
    for speaker, own in _grouped(scored, speaker_of).items():
        wrong = [p.predicted for p in own if p.predicted != p.row.label]
        labels, belief = sorted({p.row.label for p in own}), fmean(p.probabilities[p.row.label] for p in own)
        right, mistake = Share(1 - len(wrong) / len(own)), mode(wrong) if wrong else ""
        rows.append((speaker, ", ".join(labels), own[0].row.gender, len(own), right, Share(belief), mistake))
    rows.sort(key=lambda row: row[4:6])
    caption = f"Each speaker, the worst first. {sum(row[4] == 1 for row in rows)} of {len(rows)} have no mistake."
    header = ["speaker", "class", "gender", "recordings", "right", "probability of the true class", "mostly taken for"]
    section.blocks.append(Table("speakers", caption, header, rows, limit=15))
    return section


def calibration(scored: Sequence[Prediction]) -> Section:
    bins = reliability(scored)
    claimed = fmean(max(p.probabilities.values()) for p in scored)
    right = fmean(p.predicted == p.row.label for p in scored)
    numbers = Table(
        "calibration",
        "Decisions grouped by their probability, in ten bins. Points below the diagonal are overconfident; a bin with "
        "few decisions can lie anywhere.",
        ["above", "up to", "decisions", "mean probability", "right"],
        bins,
    )
    summary = (
        f"On average the model gave its answer a probability of {percent(claimed)}, and it was right in "
        f"{percent(right)} of cases. The expected calibration error is {percent(calibration_error(bins))}."
    )
    return Section("Calibration", [summary, Figure(charts.reliability(bins), numbers)])


def distribution(rows: Sequence[Row], classes: Sequence[str]) -> Table:
    """The visual paper's Table 1."""
    cells: dict[tuple[str, str | None], list[Row]] = defaultdict(list)
    for row in rows:
        for split in {row.split, ""}:
            cells[split, row.label].append(row)
            cells[split, None].append(row)
    splits = [split for split in ("train", "validation", "test", "") if (split, None) in cells]
    table = [
        [split or "all", *(f"{_speakers(cells[split, c])} / {len(cells[split, c])}" for c in [*classes, None])]
        for split in splits
    ]
    caption = "Speakers / recordings of each class, as in the visual paper's Table 1."
    return Table("splits", caption, ["split", *classes, "all"], table)


def corpus(rows: Sequence[Row], predictions: Sequence[Prediction], classes: Sequence[str]) -> Section:
    """`predictions` also stand for the rows that only trained."""
    failed = {p.id: [p.id, p.row.label, p.row.split or "any", p.status] for p in predictions if p.failure}
    section = Section("Corpus and failures", [distribution([row for row in rows if row.id not in failed], classes)])
    if failed:
        groups = _grouped(predictions, lambda row: row.label)
        counts = ", ".join(
            f"{label} {sum(bool(p.failure) for p in own)} of {len(own)}" for label, own in groups.items()
        )
        caption = f"Recordings that failed are left out of the table above, the fit and every score ({counts})."
        section.blocks.append(Table("failures", caption, ["id", "class", "split", "reason"], list(failed.values())))
    else:
        section.blocks.append("No recording failed.")
    if noted := [[p.id, p.row.label, p.note] for p in predictions if p.note]:
        section.blocks.append(Table("notes", "Recordings that were used only in part.", ["id", "class", "note"], noted))
    return section
