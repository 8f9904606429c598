"""What a report needs besides the predictions, gathered fold by fold while each fold's model exists."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.evaluation.papers import Variant
from accent_torch.evaluation.segments import Tally, merged, tally_segments
from accent_torch.evaluation.shortcuts import extract_cues
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.model.base import Model
from accent_torch.model.classifier import Classifier
from accent_torch.model.predictions import Prediction


class Trial(NamedTuple):
    """How one system did in one fold."""

    predictions: list[Prediction]
    chosen: dict[str, Any]
    tally: Tally | None
    speakers: int  # that it learnt from
    given: float  # the share of its training rows that came with an alignment


class Observation(NamedTuple):
    tally: Tally | None
    trials: list[Trial | str]  # by variant; text says why it could not be fitted
    excerpts: list[Prediction]
    streams: list[list[Prediction]]  # of a fused model, each by itself


class System(NamedTuple):
    """A variant over all folds. One that could not be fitted in some fold has a `problem` and no trials."""

    variant: Variant
    trials: list[Trial]
    problem: str

    @property
    def predictions(self) -> list[Prediction]:
        return [prediction for trial in self.trials for prediction in trial.predictions]


class Findings(NamedTuple):
    tally: Tally | None
    systems: list[System]
    excerpts: list[Prediction]
    streams: list[list[Prediction]]  # of a fused model, each by itself


class Excerpt(NamedTuple):
    """A stretch of the row with the id `source`."""

    id: str
    source: str
    start: float
    end: float


@dataclass
class Study:
    """`prepare` and `observe` run on every rank."""

    model: Model
    cue_rows: Sequence[Row] = ()
    variants: Sequence[Variant] = ()
    excerpts: Sequence[Excerpt] = ()
    seed: int = 0
    cues: Extracted | None = None
    _others: dict[tuple[int, Row], Extracted] = field(default_factory=dict)
    _cuts: dict[Row, list[Extracted]] = field(default_factory=lambda: defaultdict(list))

    @property
    def classifier(self) -> Classifier:
        """Of a fused model, the one for sound, which is what has segments and what listeners get."""
        return self.model.streams[0]

    def prepare(self, workspace: Workspace, versions: Sequence[Extracted]) -> None:
        """Each of the `versions` has the phones of one aligner. Whatever is added here keeps those phones."""
        if self.cue_rows:
            self.cues = extract_cues(workspace, self.cue_rows, self.seed)
        for rows in (version.rows for version in versions):
            for number, (_, other, *_) in enumerate(self.variants):
                if other.to(self.classifier.head.device).frontend is not self.classifier.frontend:
                    extracted = workspace.extract(other.frontend, rows, other.head.fitting_columns)
                    self._others |= {(number, row): extracted.take([index]) for index, row in enumerate(rows)}
            by_id = {row.id: row for row in rows} if self.excerpts else {}
            if sources := [(by_id[cut.source], cut) for cut in self.excerpts if cut.source in by_id]:
                cuts = [row._replace(id=cut.id, start=cut.start, end=cut.end) for row, cut in sources]
                head = self.classifier.head
                columns = head.columns if self.model.classes else head.fitting_columns
                extracted = workspace.extract(self.classifier.frontend, cuts, columns)
                for row in {row for row, _ in sources}:
                    self._cuts[row] = [extracted.take([at]) for at, (own, _) in enumerate(sources) if own == row]

    def observe(self, training: Extracted | None, scored: Extracted) -> Observation:
        cuts = [cut for row in scored.rows for cut in self._cuts.get(row, ())]
        systems = [(str(variant.classifier.head.describe()), variant.learns_from) for variant in self.variants]
        trials: dict[object, Trial | str] = {}
        for system in dict.fromkeys(systems):  # two tables may hold the same one
            assert training is not None
            try:
                trials[system] = self._try(systems.index(system), training, scored)
            except InputError as error:
                trials[system] = str(error)
        excerpts = self.classifier.score(_joined(cuts)) if cuts else []
        alone = [stream.score(part) for stream, part in zip(self.model.streams, scored.parts, strict=False)]
        tally = tally_segments(self.classifier, scored.streams[0])
        return Observation(tally, [trials[system] for system in systems], excerpts, alone)

    def _try(self, number: int, training: Extracted, scored: Extracted) -> Trial:
        _, classifier, learns_from, _ = self.variants[number]
        learnt = training.take(index for index, row in enumerate(training.rows) if learns_from(row))
        if missing := set(self.classifier.classes) - {row.label for row in learnt.rows}:
            raise InputError(f'It has no training speaker of the class "{min(missing)}".')
        if classifier.frontend is not self.classifier.frontend:
            learnt, scored = (_joined([self._others[number, row] for row in part.rows]) for part in (learnt, scored))
        chosen = classifier.fit(learnt, self.seed)
        speakers, given = {row.speaker for row in learnt.rows}, sum(bool(row.alignment) for row in learnt.rows)
        tally = tally_segments(classifier, scored)
        # Of a variant's segments only the single-segment accuracy is shown, and there may be hundreds of folds.
        tally = tally and Tally(tally.utterances, {1: tally.stretches[1]})
        return Trial(classifier.score(scored), chosen, tally, len(speakers), given / len(learnt.rows))

    def findings(self, observations: Iterable[Observation]) -> Findings:
        observations, systems = list(observations), []
        for number, variant in enumerate(self.variants):
            trials = [observation.trials[number] for observation in observations]
            problem = next((trial for trial in trials if isinstance(trial, str)), "")
            systems.append(System(variant, [t for t in trials if isinstance(t, Trial) and not problem], problem))
        excerpts = [prediction for observation in observations for prediction in observation.excerpts]
        streams = [list(chain(*folds)) for folds in zip(*(o.streams for o in observations), strict=True)]
        return Findings(merged(observation.tally for observation in observations), systems, excerpts, streams)


def _joined(parts: Sequence[Extracted]) -> Extracted:
    """Single rows of one set of features, as one."""
    return Extracted([part.rows[0] for part in parts], [part.results[0] for part in parts], parts[-1].store)
