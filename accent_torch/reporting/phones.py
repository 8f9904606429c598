"""The sections of a report for a model that scores phone segments."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from accent_torch.evaluation.segments import ACOUSTIC, MIN_TOKENS, Contrast, Point
from accent_torch.phonetics.phones import ARPABET
from accent_torch.reporting import charts
from accent_torch.reporting.charts import Series
from accent_torch.reporting.page import Figure, Section, Shaded, Share, Table, share

_MAX_PAIRS = 6  # beyond that, charts show each class against the others
_MAX_PHONES = 45
# What it means if the first class has more of a feature, and if it has less.
_DIRECTIONS = {"log duration": ("longer", "shorter"), "log energy": ("louder", "softer")}


def with_ipa(symbol: str) -> str:
    return f"{symbol} [{ARPABET[symbol]}]" if symbol in ARPABET else symbol


def amount_of_speech(points: Sequence[Point], classes: Sequence[str], listeners: Series | None) -> Section:
    """The audio paper's Figure 1."""
    points = sorted(points, key=lambda point: point.seconds)
    seconds = [point.seconds for point in points]
    series = [Series(label, seconds, [p.recall[number] for p in points]) for number, label in enumerate(classes)]
    series = [one for one in series if not np.isnan(one.y).all()]
    chance = 1 / len(series)
    series += [Series("average (UAR)", seconds, [point.uar for point in points], main=True), *filter(None, [listeners])]
    marks = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)
    ticks = [(mark, f"{mark:g}") for mark in marks if seconds[0] / 2 < mark < 2 * seconds[-1]]
    chart = charts.lines(series, "seconds of speech, without pauses", "recall", chance=chance, ticks=ticks, log=True)
    most = max(point.recordings for point in points)
    caption = (
        "Recall against the amount of speech, as in the audio paper's Figure 1. The points are stretches of 1, 5, 10 "
        "and more phones, then whole recordings"
        + (f", then up to {most} of one speaker joined. " if most > 1 else "; too few speakers have two to join. ")
        + "The stretches are cut from the scores of whole recordings, so a recipe that normalises a recording, or "
        "hears a phone's context, does better here than on a clip that short."
    )
    header = ["recordings joined", "phones", "seconds", "decisions", "UAR", *(f"recall {c}" for c in classes)]
    rows = [[*point[:4], point.uar, *map(share, point.recall)] for point in points]
    return Section("Amount of speech", [Figure(chart, Table("amount-of-speech", caption, header, rows))])


def _differences(contrast: Contrast) -> str:
    """The largest effects in words, said of the first class."""
    effects = sorted(contrast.effects.items(), key=lambda pair: -abs(pair[1]))[:3]
    return ", ".join(
        f"{_DIRECTIONS.get(name, (f'higher {name}', f'lower {name}'))[d < 0]} ({d:+.1f})"
        for name, d in effects
        if abs(d) >= 0.2
    )


def telling_phones(contrasts: Sequence[Contrast], classes: Sequence[str]) -> Section:
    section = Section("Phones and features")
    if not contrasts:
        section.blocks.append(f"No phone occurs {MIN_TOKENS} times in each of two classes of the scored recordings.")
        return section
    pairs: dict[tuple[int, int], list[Contrast]] = defaultdict(list)
    for contrast in sorted(contrasts, key=lambda c: (c.first, c.second, -c.assured)):
        pairs[contrast.first, contrast.second].append(contrast)
    few = len(pairs) <= _MAX_PAIRS
    groups = {f"{classes[a]} vs {classes[b]}": own for (a, b), own in pairs.items()}
    if not few:
        groups = {label: [c for c in contrasts if number in c[1:3]] for number, label in enumerate(classes)}
        groups = {label: own for label, own in groups.items() if own}

    section.blocks.append(_phone_chart(groups, few))
    with_features = any(contrast.effects for contrast in contrasts)
    header = ["first", "second", "phone", "tokens", "right", *["the first, against the second"] * with_features]
    shown = 5 if few else 1
    rows = [
        [classes[a], classes[b], with_ipa(c.phone), sum(c.tokens), Share(c.accuracy), _differences(c)][: len(header)]
        for (a, b), own in pairs.items()
        for c in own[:shown]
    ]
    caption = f"The most telling phone{'s' * few} for each pair of classes; rare phones are ranked with a margin."
    if with_features:
        caption += " Brackets hold the difference in standard deviations (Cohen's d), for features that the model uses."
        caption += " Where the recipe normalises, they are relative to the speaker's own voice and tempo."
    everything = [
        [classes[c.first], classes[c.second], c.phone, *c.tokens, c.accuracy, *map(c.effects.get, ACOUSTIC)]
        for own in pairs.values()
        for c in own
    ]
    columns = ["first", "second", "phone", "tokens of first", "tokens of second", "right"]
    columns += [f"d {name}" for name in ACOUSTIC]
    section.blocks += [
        Table("telling-phones", caption, header, rows),
        Table("contrasts", "Every phone, for every pair of classes:", columns, everything, limit=0),
    ]
    if with_features:
        section.blocks.append(_feature_table(groups, few))
    return section


def _phone_chart(groups: dict[str, list[Contrast]], few: bool) -> Figure:
    accuracies: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, own in groups.items():
        for contrast in own:
            accuracies[contrast.phone][name].append(contrast.accuracy)
    table = {phone: [fmean(own[g]) if g in own else np.nan for g in groups] for phone, own in accuracies.items()}
    order = sorted(table, key=lambda phone: -np.nanmean(table[phone]))
    drawn = order[:_MAX_PHONES]
    series = [Series(name, range(len(drawn)), [table[p][at] for p in drawn]) for at, name in enumerate(groups)]
    tenths = 10 * np.array([one.y for one in series])
    limits = min(0.4, np.floor(np.nanmin(tenths)) / 10), max(0.7, np.ceil(np.nanmax(tenths)) / 10)
    ticks, width = list(enumerate(drawn)), max(5, 0.29 * len(drawn))
    chart = charts.lines(series, "phone", "right", chance=0.5, ticks=ticks, joined=False, limits=limits, width=width)
    caption = "How often one token of a phone, in the scored recordings, picks the right one of two classes" + (
        "." if few else ", averaged for each class over its pairings with the others."
    )
    rows = [[phone, *map(share, table[phone])] for phone in order]
    return Figure(chart, Table("phones", caption, ["phone", *groups], rows))


def _feature_table(groups: dict[str, list[Contrast]], few: bool) -> Table:
    def size(own: Sequence[Contrast], feature: str) -> float:
        weights = [sum(contrast.tokens) for contrast in own]
        return fmean([abs(contrast.effects.get(feature, 0)) for contrast in own], weights)

    sizes = {feature: [size(own, feature) for own in groups.values()] for feature in ACOUSTIC}
    largest = max(map(max, sizes.values())) or 1
    rows = [
        [name, *(Shaded(d, d / largest) for d in sizes[name])] for name in sorted(sizes, key=lambda f: -sum(sizes[f]))
    ]
    caption = (
        f"How far each feature separates {'two classes' if few else 'a class from each other one'}: the size of d, "
        "averaged over all tokens, and zero where the phone's model does not use the feature. MFCCs describe the "
        "spectrum of the segment: the first its tilt, the next few mainly the formants, and the later ones finer "
        "detail. F0 also reflects the classes' mix of genders, unless the recipe normalises it."
    )
    return Table("features", caption, ["feature", *groups], rows)
