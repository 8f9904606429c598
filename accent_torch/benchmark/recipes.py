"""A whole recipe, from files to scores with nothing stored beforehand, and where its time goes."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from accent_torch.benchmark.stages import videos
from accent_torch.benchmark.timing import clock
from accent_torch.data import splits
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures, SpeechEncoder
from accent_torch.model.base import Model


def has_encoder(model: Model) -> bool:
    return any(isinstance(stream.frontend, SpeechEncoder) for stream in model.streams)


class RecipeRun:
    """Extracts, then fits and scores if the rows have the labels for it. Each call adds to `history`."""

    def __init__(self, model: Model, rows: Sequence[Row], device: torch.device) -> None:
        only_lips = all(isinstance(stream.frontend, MouthFeatures) for stream in model.streams)
        self.model, self.rows, self.device = model.to(device), videos(rows) if only_lips else rows, device
        self.can_fit = not any(splits.training_problems(self.rows))
        self.history: list[dict[str, float]] = []
        self.succeeded = 0

    def __call__(self) -> None:
        self.history.append(defaultdict(float))
        aligns = any(stream.frontend.phones_needed for stream in self.model.streams)
        rest = "aligning and decoding" if aligns and not all(row.alignment for row in self.rows) else "decoding"
        with tempfile.TemporaryDirectory() as folder:
            with self._front_ends_timed(), self._timed(rest):
                corpus = self.model.extract(Workspace(Path(folder)), self.rows, range(len(self.rows)))
            self.history[-1][rest] -= self.history[-1]["front end"]
            self.succeeded = len(corpus.keys())
            if not self.succeeded:
                raise InputError(f"every recording failed, the first with: {corpus.results[0]}")
            if self.can_fit:
                with self._timed("fit"):
                    self.model.fit(corpus)
                with self._timed("score"):
                    self.model.score(corpus)

    def parts(self) -> dict[str, float]:
        """Median seconds after the warm-up. Decoders work ahead, so theirs is the time spent waiting and storing."""
        return {name: statistics.median(run[name] for run in self.history[1:]) for name in self.history[-1]}

    def _add(self, part: str, sign: int) -> None:
        self.history[-1][part] += sign * clock(self.device)

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        self._add(part, -1)
        yield
        self._add(part, 1)

    @contextmanager
    def _front_ends_timed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for frontend in (stream.frontend for stream in self.model.streams):
                hooks.enter_context(frontend.register_forward_pre_hook(lambda *_: self._add("front end", -1)))
                after = frontend.register_forward_hook(lambda *_: self._add("front end", 1), always_call=True)
                hooks.enter_context(after)
            yield
