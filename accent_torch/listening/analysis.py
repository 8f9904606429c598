"""How well listeners do, how far they agree, and what their answers depend on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, multimode
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.evaluation.intervals import Estimate, resample
from accent_torch.listening.answers import Answer
from accent_torch.model.predictions import Prediction

_QUARTERS = ("first quarter", "second quarter", "third quarter", "last quarter")


class Judge(NamedTuple):
    name: str
    uar: Estimate
    recall: dict[str, Estimate]


class Comparison(NamedTuple):
    shared: int  # the segments that both the listeners and the model judged
    judges: list[Judge]
    agreement: list[tuple[str, str, float | None]]


def _shares(answers: Sequence[Answer], credit: Sequence[float], groups: Sequence[Any]) -> dict[Any, NDArray]:
    """Each group's mean credit: as observed, and then in each resampling of speakers and listeners."""
    speakers = resample([a.segment.speaker for a in answers], [a.segment.label for a in answers])
    listeners = resample([a.listener for a in answers], [None] * len(answers), seed=1)
    weights = np.concatenate([np.ones((1, len(answers))), *(block * next(listeners, 1) for block in speakers)])
    members = {group: np.array([own == group for own in groups]) for group in sorted(set(groups))}
    with np.errstate(invalid="ignore"):
        return {group: weights @ (among * np.array(credit)) / (weights @ among) for group, among in members.items()}


def _estimate(values: NDArray) -> Estimate:
    return Estimate.of(values[0], values[1:])


def judge(name: str, answers: Sequence[Answer], credit: Sequence[float] | None = None) -> Judge:
    recall = _shares(answers, credit or [a.right for a in answers], [a.segment.label for a in answers])
    return Judge(name, _estimate(np.mean(list(recall.values()), 0)), {c: _estimate(r) for c, r in recall.items()})


def alpha(units: Sequence[Sequence[Any]], distance: Callable[[Any, Any], float]) -> float | None:
    """Krippendorff's alpha of the values given to each unit, which allows for listeners who stopped early."""

    def disagreement(values: Sequence[Any]) -> float:
        counts = Counter(values).items()
        return sum(m * n * distance(a, b) for a, m in counts for b, n in counts) / (len(values) - 1)

    units = [unit for unit in units if len(unit) > 1]
    expected = disagreement([value for unit in units for value in unit]) if units else 0
    return 1 - sum(map(disagreement, units)) / expected if expected else None


def kappa(pairs: Sequence[tuple[str, str]]) -> float | None:
    """Cohen's."""
    first, second = Counter(a for a, _ in pairs), Counter(b for _, b in pairs)
    expected = sum(first[value] * second[value] for value in first) / len(pairs) ** 2 if pairs else 1
    return (fmean(a == b for a, b in pairs) - expected) / (1 - expected) if expected < 1 else None


def compare(answers: Sequence[Answer], excerpts: Sequence[Prediction]) -> Comparison:
    """If the model scored none of the segments, the listeners stand alone."""
    model = {p.id: p.predicted for p in excerpts if p.predicted}
    by_segment = defaultdict(list)
    for answer in answers:
        by_segment[answer.segment.id].append(answer)
    shared = [own for name, own in by_segment.items() if name in model]
    groups = shared or list(by_segment.values())
    once, votes = [own[0]._replace(listener="") for own in groups], [multimode(a.accent for a in own) for own in groups]
    judges = [judge("model", once, [model[a.segment.id] == a.segment.label for a in once])] if shared else []
    judges += [
        judge("listeners", [answer for own in groups for answer in own]),
        judge(
            "majority of listeners", once, [(a.segment.label in v) / len(v) for a, v in zip(once, votes, strict=True)]
        ),
    ]
    accents, strengths = ([[getattr(a, n) for a in own] for own in by_segment.values()] for n in ("accent", "strength"))
    agreement = [
        ("listeners, on the accent", "Krippendorff's alpha", alpha(accents, lambda a, b: a != b)),
        ("listeners, on its strength", "Krippendorff's alpha, interval", alpha(strengths, lambda a, b: (a - b) ** 2)),
        (
            "a listener and the model",
            "Cohen's kappa",
            kappa([(a.accent, model[a.segment.id]) for own in shared for a in own]),
        ),
    ]
    return Comparison(len(shared), judges, agreement)


def effects(answers: Sequence[Answer], excerpts: Sequence[Prediction]) -> dict[str, list[list[Any]]]:
    """For each level of each factor: its name, answers, share right, lead over the first level, mean strength, and
    the model's share right on the same segments."""
    model = {p.id: p.predicted == p.row.label for p in excerpts if p.predicted}
    total, longest = (
        max(max(a.position, a.test_length) for a in answers) or 1,
        max(a.segment.seconds for a in answers) or 1,
    )
    thirds = [f"{longest * n / 3:.1f} to {longest * (n + 1) / 3:.1f} s" for n in range(3)]

    def part(names: Sequence[str], fraction: float) -> tuple[int, str]:
        number = min(max(int(np.ceil(fraction * len(names) - 1e-6)) - 1, 0), len(names) - 1)
        return number, names[number]

    factors: dict[str, list[tuple[int, str]]] = {
        "speaker-background": [(0, a.segment.label) for a in answers],
        "listener-background": [(0, a.language) for a in answers],
        "segment-length": [part(thirds, a.segment.seconds / longest) for a in answers],
        "time-into-test": [part(_QUARTERS, a.position / total) for a in answers],
    }
    tables: dict[str, list[list[Any]]] = {}
    for name, groups in factors.items():
        shares, rows = _shares(answers, [a.right for a in answers], groups), tables.setdefault(name, [])
        for level, right in shares.items():
            own = [answer for answer, group in zip(answers, groups, strict=True) if group == level]
            lead = _estimate(right - next(iter(shares.values()))) if rows else ""
            theirs = [model[a.segment.id] for a in own if a.segment.id in model]
            strength = fmean(a.strength for a in own)
            rows.append(
                [level[1], len(own), _estimate(right), lead, strength, Estimate(fmean(theirs) if theirs else None)]
            )
    return tables
