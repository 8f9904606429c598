"""Fit and score fold after fold. The ranks share out the folds."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from accent_torch.data.manifest import Row
from accent_torch.data.splits import Fold, duplicate_problems, refuse, too_few_speakers
from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.model.base import Model
from accent_torch.model.predictions import Prediction, summarise

_MAX_ALIGNERS = 5
_LEAST_TO_EVALUATE, _LEAST_TO_FIT = 2, 3  # speakers in a class: a model that is kept is calibrated on some of them
_ROWS_PER_FOLD = 256


class Scored(NamedTuple):
    predictions: list[Prediction]  # in the order of the rows
    choices: list[dict[str, Any]]  # by fold, as are the observations
    observations: list[Any]


def extract_for_folds(
    model: Model, workspace: Workspace, rows: Sequence[Row], folds: Sequence[Fold]
) -> list[Extracted]:
    """Features to learn from. Automatic phones come from an aligner that has not heard the scored speakers.

    An aligner for each of many folds would take hours, so folds share one, which learns from the rows that none of
    them scores. Fold k uses result k, counting round.
    """
    automatic = model.streams[0].reads_phones and not all(row.alignment for row in rows)
    count, versions, unscored = min(len(folds), _MAX_ALIGNERS) if automatic and folds else 1, [], []
    for first in range(count):
        sharing = range(first, len(folds), count) if automatic else ()
        scored = {index for number in sharing for index in folds[number].scored}
        unscored.append([index for index in range(len(rows)) if index not in scored])
        versions.append(model.extract(workspace, rows, unscored[-1]))
    usable = versions[0].take(versions[0].keys())
    if not usable.rows:
        raise InputError(summarise("Read", versions[0].outcomes()))
    refuse(duplicate_problems(versions[0].duplicates()))
    for problem in too_few_speakers(rows, usable.rows, _LEAST_TO_EVALUATE if folds else _LEAST_TO_FIT):
        raise InputError(problem + f"\n{summarise('Read', versions[0].outcomes())}" * (len(usable.rows) < len(rows)))
    return [model.for_fitting(workspace, *pair) for pair in zip(versions, unscored, strict=True)]


def without_training(rows: Sequence[Row]) -> list[Fold]:
    """Folds in which a fitted model scores every row."""
    return [Fold(None, range(len(rows))[at : at + _ROWS_PER_FOLD]) for at in range(0, len(rows), _ROWS_PER_FOLD)]


def score_folds(
    model: Model,
    workspace: Workspace,
    versions: Sequence[Extracted],
    folds: Sequence[Fold],
    fit: Callable[[Extracted, Extracted], tuple[dict[str, Any], Extracted]] = lambda training, scored: ({}, scored),
    observe: Callable[[Extracted | None, Extracted], Any] = lambda training, scored: None,
) -> Scored:
    """`observe` is given each fold's training rows, if any, and its scored rows, while the model is that fold's.

    `fit` returns what it chose, and the scored rows as the fitted front end hears them.
    """
    share, own = range(workspace.rank, len(folds), workspace.ranks), []
    with workspace.progress("Scoring", len(share)) as advance:
        for number in share:
            (training, scored), extracted = folds[number], versions[number % len(versions)]
            learnt, unseen = None if training is None else extracted.take(training), extracted.take(scored)
            chosen: list[dict[str, Any]] = []
            if learnt is not None:
                *chosen, unseen = fit(learnt, unseen)
            own.append((number, dict(zip(scored, model.score(unseen), strict=True)), chosen, observe(learnt, unseen)))
            advance()
    _, scores, choices, observations = zip(*sorted(chain(*workspace.gather(own)), key=itemgetter(0)), strict=True)
    predictions = {index: prediction for fold in scores for index, prediction in fold.items()}
    return Scored([predictions[index] for index in sorted(predictions)], list(chain(*choices)), list(observations))
