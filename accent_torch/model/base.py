"""What every fitted model offers: it scores extracted rows, and predicts from files."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.fingerprints import known_content, packed, unpacked
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.estimators.fitted import Fitted
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends.base import FrontEnd
from accent_torch.model.calls import (
    DATA_KEYWORDS,
    plain,
    python_terms,
    refuse_unknown,
    warn,
)
from accent_torch.model.embeddings import embeddings
from accent_torch.model.predictions import Prediction, summarise
from accent_torch.model.priors import Priors, class_priors, with_priors
from accent_torch.model.python_workspace import PythonWorkspace
from accent_torch.model.speakers import by_speaker
from accent_torch.model.waveforms import WaveformClassifier, takes_waveforms
from accent_torch.ops.memory import limited_to, within_memory
from accent_torch.ops.precision import named_dtype
from accent_torch.store.shards import digest_of

if TYPE_CHECKING:
    from accent_torch.model.classifier import Classifier

Outcome = Failure | Float[Tensor, " class"]  # log probabilities


class Model(Fitted, ABC):
    """What a checkpoint holds: one classifier, or two that are fused."""

    def __init__(self, *buffers: str) -> None:
        super().__init__(*buffers)
        self.classes: list[str] = []
        self.speakers: list[str] = []  # hashes of their names, to notice a test on training speakers
        self.record: dict[str, Any] = {}  # of a model that has just been fitted: what fit.json holds
        self._module: tuple[WaveformClassifier, ...] = ()  # in a tuple, it stays out of the state dict
        self._recognisers: dict[object, FrontEnd] = {}

    @property
    @abstractmethod
    def streams(self) -> list["Classifier"]: ...

    @abstractmethod
    def extract(self, workspace: Workspace, rows: Sequence[Row], training: Iterable[int] | None = None) -> Extracted:
        """Features of the rows. To fit, give the indices of the `training` rows, on which an aligner may be trained."""

    @abstractmethod
    def for_fitting(self, workspace: Workspace, corpus: Extracted, training: Iterable[int]) -> Extracted:
        """Add what only fitting needs: the phones of some `training` rows, and the changed copies."""

    @abstractmethod
    def fit(self, corpus: Extracted, seed: int = 0) -> dict[str, Any]:
        """Learn from the rows, except those of the validation split, which only tune. Returns what was chosen."""

    @abstractmethod
    def outcomes(
        self, corpus: Extracted, groups: Sequence[Sequence[int]] | None = None
    ) -> Iterator[tuple[Outcome, str]]:
        """One for each row, or each group of rows, with anything that the user should know about it."""

    def as_module(self, precision: str | int | None = None) -> WaveformClassifier:
        """A module from 16 kHz waveforms to log probabilities, on the model's device, to give to `torch.export`."""
        return WaveformClassifier(self.streams, named_dtype(precision))

    def warm(self) -> Self:
        """Build the networks that `forward` needs, which cannot be done while it is being traced."""
        self._module = (self.compact().as_module(),) if takes_waveforms(self.streams) else ()
        return self

    def forward(self, waveforms: Float[Tensor, "*item sample"]) -> Float[Tensor, "*item class"]:
        """As the module that `as_module` gives."""
        if not (self._module and self._module[0].device == self.streams[0].head.device):
            self._module = (self.as_module(),)
        return self._module[0](waveforms)

    def combine(self, corpus: Extracted) -> dict[str, Any]:
        """Weigh the streams, once they are calibrated. Returns what was chosen."""
        return {}

    def complete(self, workspace: Workspace, corpus: Extracted) -> None:
        """Add what only new recordings will need, so that a checkpoint can predict from media and know its own."""
        for stream, part in zip(self.streams, corpus.streams, strict=True):
            for name, tuning in (("learnt", False), ("tuned_on", True)):
                own = [
                    mark for at, mark in part.fingerprints().items() if (part.rows[at].split == "validation") == tuning
                ]
                setattr(stream, name, torch.from_numpy(packed(own)))
            stream.frontend.prepare(part.rows)
            stream.frontend.keep_for(stream.head.columns)
            aligns = stream.frontend.phones_needed == "always" or stream.head.finds_phones  # the second, to `explain`
            if (
                aligns
                and not stream.aligner.fitted
                and (given := [r for r in part.take(part.keys()).rows if r.alignment])
            ):
                stream.train_aligner(workspace, given)

    def has_heard(self, speakers: Iterable[str]) -> list[str]:
        """Those of the speakers whose names were in the training data."""
        known = set(self.speakers)
        return sorted(
            speaker for speaker in set(speakers) if {digest_of(speaker), digest_of(speaker.casefold())} & known
        )

    def has_learnt(self, corpus: Extracted, or_tuned: bool) -> list[int]:
        """The rows whose sound or pictures were in the training data. A checkpoint before format 3 cannot tell."""
        found: set[int] = set()
        for stream, part in zip(self.streams, corpus.streams, strict=True):
            known = [
                mark for own in (stream.learnt, stream.tuned_on)[: 1 + or_tuned] for mark in unpacked(own.cpu().numpy())
            ]
            indices = list(own_marks := part.fingerprints())
            found |= {indices[at] for at in known_content(known, list(own_marks.values()))}
        return sorted(found)

    @within_memory
    @torch.no_grad()
    def score(self, corpus: Extracted) -> list[Prediction]:
        """One prediction for each row, the failed ones too."""
        notes, pairs = corpus.notes(), zip(corpus.rows, self.outcomes(corpus), strict=True)
        return [self._prediction(row, outcome, notes.get(at), note) for at, (row, (outcome, note)) in enumerate(pairs)]

    @within_memory
    @torch.no_grad()
    def score_speakers(self, corpus: Extracted) -> list[Prediction]:
        """One prediction for each speaker, whose name is its id."""
        groups = list(by_speaker(corpus.rows).values())
        firsts = ((row := corpus.rows[own[0]])._replace(id=row.speaker) for own in groups)
        found = zip(firsts, groups, self.outcomes(corpus, groups), strict=True)
        return [self._prediction(first, *scored)._replace(recordings=len(own)) for first, own, scored in found]

    def _prediction(self, row: Row, outcome: Outcome, *notes: str | None) -> Prediction:
        if isinstance(outcome, Failure):
            return Prediction(row, {}, outcome)
        probabilities = dict(zip(self.classes, outcome.exp().tolist(), strict=True))
        return Prediction(row, probabilities, None, "; ".join(filter(None, notes)))

    @python_terms()
    def save(self, path: str | Path) -> None:
        """Write a checkpoint, which `accent_torch.load` and the commands open."""
        from accent_torch.model.checkpoint import write_checkpoint  # it builds this class's subclasses

        if (file := Path(path)).is_dir():
            raise InputError(f"{file} is a folder. Give a file name, such as {file / 'model.ckpt'}.")
        for part in (part for stream in self.streams for part in (stream.frontend, stream.head)):
            part.refuse_unless_restorable()
        write_checkpoint(file, self)

    @python_terms()
    def predict(
        self,
        inputs: Any,
        precision: str | int | None = None,
        *,
        priors: Priors | None = None,
        by: str | None = None,
        **settings: Any,
    ) -> list[Prediction]:
        """A prediction for each recording, in order. One that gets no decision has the reason in its `status`.

        Args:
            inputs: Files, folders, encoded bytes, arrays, tensors or dicts, alone or in a list; a DataFrame, a
                `datasets.Dataset`, or a manifest's path.
            precision: That of the networks: 32, "bf16-mixed" or "16-mixed".
            priors: A share or a count for each class. Without them, the classes count as equally common.
            by: With "speaker", a prediction for each speaker, from all of their recordings.
            settings: `sample_rate`, for arrays and tensors; `verbose`; and the `--data.` options, such as `store`.
        """
        shares = None if priors is None else class_priors(priors, self.classes)
        if by not in (None, "recording", "speaker"):
            raise InputError(f'`by` is "recording" or "speaker", and not {by!r}.')
        with self._extracted(inputs, precision, **settings) as corpus:
            predictions = self.score_speakers(corpus) if by == "speaker" else self.score(corpus)
        return with_priors(predictions, shares) if shares else predictions

    @python_terms()
    def embed(self, inputs: Any, precision: str | int | None = None, **settings: Any) -> Float[Tensor, "input dim"]:
        """A vector for each recording, in order, on the CPU. The arguments are those of `predict`.

        The row of a recording that fails is NaN, and a warning says why. If all fail, that is an InputError.
        """
        with self._extracted(inputs, precision, **settings) as corpus:
            found = list(embeddings([stream.head for stream in self.streams], corpus.streams))
        summary = summarise("Embedded", zip(corpus.rows, found, strict=True))
        if (example := next((vector for vector in found if isinstance(vector, Tensor)), None)) is None:
            raise InputError(summary)
        if any(isinstance(vector, Failure) for vector in found):
            warn(f"{summary}\nTheir rows are NaN.")
        return torch.stack([vector if isinstance(vector, Tensor) else example * torch.nan for vector in found])

    @contextmanager
    def _extracted(
        self,
        inputs: Any,
        precision: str | int | None,
        sample_rate: int | None = None,
        verbose: bool = False,
        **data: Any,
    ) -> Iterator[Extracted]:
        refuse_unknown(data, [*DATA_KEYWORDS, "sample_rate", "precision", "verbose"], "This call")
        corpus, dtype = Corpus(**plain(data)), named_dtype(precision)
        rows = [] if isinstance(inputs, list | tuple) and not inputs else corpus.read(inputs, sample_rate)
        with tempfile.TemporaryDirectory() as folder, limited_to(corpus.batch_mb):
            root = Path(corpus.store or folder).absolute()
            workspace = PythonWorkspace(root, corpus, precision=dtype, spare=Path(folder), kept=self._recognisers)
            if verbose:
                workspace.progress = progress
            yield self.extract(workspace, rows)
