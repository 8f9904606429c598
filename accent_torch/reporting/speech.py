"""Explain a decision from sound: how it built up over time, and which phones and words weighed most."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from accent_torch.alignment.outputs import aligned_tiers
from accent_torch.alignment.steps import with_phones
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation.segments import segment_batches
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.alignments import Interval, parts_of, read_intervals
from accent_torch.heads import SegmentHead
from accent_torch.listening.excerpts import as_wav
from accent_torch.media.cues import samples_of, span_seconds
from accent_torch.model.classifier import Classifier
from accent_torch.phonetics import phones
from accent_torch.reporting import charts
from accent_torch.reporting.charts import Series
from accent_torch.reporting.page import Figure, Notice, Part, Section, Shaded, Table, data_url
from accent_torch.reporting.phones import with_ipa

Tiers = dict[str, list[Interval]]
_PREFIXES = 8
_MAX_POINTS = 600
_SHOWN_SECONDS = 120  # bounds the page's sound and transcript; its tables and the TextGrid cover everything
_RATE = 16_000
_ALIGNED = "The phones are the alignment's: an automatic one gives the dictionary's, and not what was really said."
_FOUND = "The phones are those that the model heard, and some will be wrong. With --transcript it also shows the words."


class Token(NamedTuple):
    """A phone or a word. Its weight is positive where it speaks for the decision."""

    start: float
    end: float
    label: str
    weight: float
    word: str = ""
    parts: Sequence["Token"] = ()


def explain_speech(classifier: Classifier, workspace: Workspace, one: Extracted) -> tuple[Section, Tiers]:
    """`one` holds a single row, which the classifier scores."""
    (row,), classes = one.rows, classifier.classes
    if not isinstance(head := classifier.head, SegmentHead):
        return _by_prefixes(classifier, workspace, row)
    (batch,) = segment_batches(head, one)
    own, departures, batch = head.segment_scores(batch), classifier.evidence(batch).departures, head.segments(batch)
    running = classifier.log_probabilities(own.cumsum().values, own.steps() + 1, departures).cpu().numpy()
    first, second = np.argsort(-running[-1], kind="stable")[:2]
    weights = (own.values[:, first] - own.values[:, second]).cpu().numpy()
    odds = float(running[-1, first] - running[-1, second])
    weights *= abs(odds / weights.sum()) if weights.sum() else 1  # calibration scales all the evidence alike

    spans, symbols = batch["time"].values.round(decimals=4).tolist(), map(phones.decode, batch["phone"].values.tolist())
    tokens = [
        Token(a, b, symbol, weight) for (a, b), symbol, weight in zip(spans, symbols, weights.tolist(), strict=True)
    ]
    words = _gather(tokens, _words(classifier, workspace, row))
    said, other, ends = classes[first], classes[second], [token.end for token in tokens]
    largest = max(abs(word.weight) for word in words) or 1, max(abs(token.weight) for token in tokens) or 1
    sound = as_wav(samples_of(row, _RATE, row.start, min(row.end or np.inf, row.start + _SHOWN_SECONDS)), _RATE)
    shown = [word for word in words if word.end <= row.start + _SHOWN_SECONDS]
    section = Section("From the sound", [_running_figure(ends, np.exp(running), classes, "phone")])
    if row.recognised:
        section.blocks.append(
            Notice("These words were recognised automatically, and may be wrong. Give --transcript to correct them.")
        )
    section.blocks += [
        f'Blue speaks for "{said}", and orange for the runner-up, "{other}". A weight is a share of the log odds '
        f"between the two, which come to {odds:.2f} in all. {_FOUND if head.finds_phones else _ALIGNED} "
        "Click to hear a part." + f" The first {_SHOWN_SECONDS} s are shown." * (len(shown) < len(words)),
        Part(
            "words.html",
            {"words": shown, "largest": largest, "start": row.start, "sound": data_url(sound, "audio/wav")},
        ),
        *_weight_tables(words, said, other),
    ]

    def signed(token: Token) -> Interval:
        return Interval(token.start, token.end, f"{said if token.weight >= 0 else other} {abs(token.weight):.3f}")

    named = [word for word in words if word.label]
    tiers = {
        "words": [Interval(*word[:3]) for word in named],
        "word evidence": list(map(signed, named)),
        "phones": [Interval(*token[:3]) for token in tokens],
        "phone evidence": list(map(signed, tokens)),
        "running decision": _leaders(spans, np.exp(running), classes),
    }
    return section, {name: intervals for name, intervals in tiers.items() if intervals}


def _by_prefixes(classifier: Classifier, workspace: Workspace, row: Row) -> tuple[Section, Tiers]:
    """Any head can be asked what it makes of the recording so far."""
    edges = (row.start + np.linspace(0, span_seconds(row), _PREFIXES + 1)).round(2).tolist()
    prefixes = [row._replace(end=end) for end in edges[1:-1]] + [row]
    scored = classifier.score(workspace.extract(classifier.frontend, prefixes, classifier.head.columns))
    kept = [number for number, prediction in enumerate(scored) if not prediction.failure]
    running = np.array([list(scored[number].probabilities.values()) for number in kept])
    spans = [edges[number : number + 2] for number in kept]
    figure = _running_figure([end for _, end in spans], running, classifier.classes, "eighth of the recording")
    note = "This model scores a recording as a whole, so it cannot say which phones or words decided."
    return Section("From the sound", [figure, note]), {"running decision": _leaders(spans, running, classifier.classes)}


def _leaders(spans: Sequence[Sequence[float]], running: np.ndarray, classes: Sequence[str]) -> list[Interval]:
    pairs = zip(spans, running, strict=True)
    return [Interval(start, end, f"{classes[now.argmax()]} {now.max():.0%}") for (start, end), now in pairs]


def _running_figure(ends: Sequence[float], running: np.ndarray, classes: Sequence[str], step: str) -> Figure:
    drawn = np.unique(np.linspace(0, len(ends) - 1, _MAX_POINTS).round().astype(int))
    ranked = np.argsort(-running[-1], kind="stable")  # so that the decision is blue and the runner-up orange
    series = [Series(classes[n], np.array(ends)[drawn].tolist(), running[drawn, n].tolist()) for n in ranked]
    chart = charts.lines(series, "seconds", "probability", marked=len(ends) <= _PREFIXES, width=8.5)
    rows = [[end, *now] for end, now in zip(ends, running.tolist(), strict=True)]
    caption = f"The probability of each class after each {step}, given all before it."
    return Figure(chart, Table("running-probabilities", caption, ["seconds", *(f"p_{c}" for c in classes)], rows))


def _words(classifier: Classifier, workspace: Workspace, row: Row) -> list[Interval]:
    """From the aligner, from a word tier beside the phones, or from TIMIT's .wrd file. There may be none."""
    if row.transcript and not row.has_phones and classifier.aligner.fitted:
        (row,) = with_phones(workspace, classifier.aligner, [row], required=False)
    if not row.has_phones:
        return []
    if row.aligned:
        return aligned_tiers(workspace.alignment(row), classifier.aligner.dictionary.words(row.transcript))["words"]
    path = row.locate(row.alignment)
    with suppress(InputError):
        for beside in (path.with_suffix(suffix) for suffix in (".wrd", ".WRD")):
            if path.suffix.lower() == ".phn" and beside.is_file():
                return read_intervals(beside)
        kind, tiers = parts_of(path)
        names = [name for name in tiers if kind == "tier" and re.search(r"words?\b|\bort\b", name, re.IGNORECASE)]
        # With several speakers, tiers are named like "ana - words" and "ana - phones".
        owner = re.sub(r"(?i)phones?", "", row.tier).strip(" -_") or row.speaker
        names = names if len(names) == 1 else [n for n in names if owner and re.search(rf"\b{re.escape(owner)}\b", n)]
        return tiers[names[0]] if len(names) == 1 else []
    return []


def _gather(tokens: Sequence[Token], words: Sequence[Interval]) -> list[Token]:
    """Each phone goes to the word that holds its middle. A phone outside every word stands alone, without a label."""
    words = sorted(word for word in words if word.label.strip())
    places = np.searchsorted([word.start for word in words], [(t.start + t.end) / 2 for t in tokens], "right") - 1
    groups: dict[tuple[int, float], list[Token]] = defaultdict(list)
    for token, place in zip(tokens, places.tolist(), strict=True):
        if place >= 0 and token.start + token.end <= 2 * words[place].end:
            groups[place, 0].append(token._replace(word=words[place].label))
        else:
            groups[-1, token.start].append(token)
    return [
        Token(own[0].start, own[-1].end, own[0].word, sum(t.weight for t in own), "", own) for own in groups.values()
    ]


def _weight_tables(words: Sequence[Token], said: str, other: str) -> list[Table]:
    def table(
        name: str, caption: str, header: Sequence[str], rows: Sequence[Sequence[object]], weights: list[float]
    ) -> Table:
        largest = max(map(abs, weights)) or 1
        ranked = sorted(zip(rows, weights, strict=True), key=lambda pair: -abs(pair[1]))
        cells = [[*row, Shaded(weight, weight / largest), said if weight >= 0 else other] for row, weight in ranked]
        return Table(name, caption, [*header, "weight", "speaks for"], cells, limit=8)

    tokens, named, kinds = [t for w in words for t in w.parts], [w for w in words if w.label], defaultdict(list)
    for token in tokens:
        kinds[token.label].append(token.weight)
    tables = []
    if named:
        rows = [[w.label, " ".join(t.label for t in w.parts), w.start] for w in named]
        caption = "The words that weighed most."
        tables.append(table("words", caption, ["word", "phones", "at (s)"], rows, [w.weight for w in named]))
    rows = [[with_ipa(t.label), t.word, t.start] for t in tokens]
    caption = "The single phones that weighed most."
    tables.append(table("tokens", caption, ["phone", "in", "at (s)"], rows, [t.weight for t in tokens]))
    counts, caption = (
        [[with_ipa(label), len(own)] for label, own in kinds.items()],
        "Each phone, summed over its tokens.",
    )
    return [*tables, table("phones", caption, ["phone", "tokens"], counts, [sum(own) for own in kinds.values()])]
