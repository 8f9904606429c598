"""An HMM of three-state units with a pause and a garbage model: training from nothing, and forced alignment."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from accent_torch.estimators.mixtures import Mixtures, with_ones
from accent_torch.estimators.topology import STATES, Costs, Passage, Word, self_loops, word_graphs
from accent_torch.ops.chunks import in_chunks
from accent_torch.ops.logarithms import log_sum
from accent_torch.ops.memory import budget
from accent_torch.ops.precision import full_precision
from accent_torch.ops.trellis import occupancy, viterbi
from accent_torch.ragged import Ragged, ranges

# Frames overlap and share their deltas, so their likelihoods count for less than independent ones would.
_SEARCH_SCALE, _FLAT_START_SCALE = 0.25, 0.1
_STRENGTH = 20
_GUESS_PRECISION = 3.0
_WINDOW, _WINDOW_WORDS, _LOOKAHEAD = 4500, 260, 500  # a longer recording is searched window by window
_PHRASE = 800
_BLOCK_BYTES, _EMISSION_BYTES = 1500, 1200  # a search's working memory for each state, and for each frame
_FLUENT = Costs(garbage=math.inf, skip=math.inf, repeat=math.inf)


class Utterance(NamedTuple):
    frames: Float[Tensor, "frame dim"]
    quiet: Bool[Tensor, " frame"]  # far below the speech, so a pause is always a fair explanation
    words: Sequence[Word]
    complete: bool = True  # if not, the words go on after the frames end


class Path(NamedTuple):
    """An alignment, frame by frame, on the host."""

    columns: Int[Tensor, " frame"]
    words: Int[Tensor, " frame"]  # -1 between words
    opens: Bool[Tensor, " frame"]  # a unit, a pause or a stretch of garbage starts here
    opens_word: Bool[Tensor, " frame"]
    hubs: Int[Tensor, " frame"]  # the number of words before this one, or before this gap
    shortfall: Float[Tensor, "frame 2"]  # how much worse than the best state the path's is, and the garbage model


def batches_that_fit(utterances: Sequence[Utterance], cell_bytes: float) -> Iterator[list[int]]:
    """Indices of utterances of similar length whose trellis fits in the budget, beside their frames."""
    batch: list[int] = []
    widest = 0
    for index in sorted(range(len(utterances)), key=lambda index: -len(utterances[index].frames)):
        states = 150 + sum(3 + STATES * sum(map(len, word)) for word in utterances[index].words)
        longest = utterances[batch[0] if batch else index].frames
        each = max(widest, states) * (len(longest) * cell_bytes + _BLOCK_BYTES) + len(longest) * _EMISSION_BYTES
        if batch and (len(batch) + 1) * each > 0.8 * budget(longest.device):
            yield batch
            batch, widest = [], 0
        batch.append(index)
        widest = max(widest, states)
    if batch:
        yield batch


def _window(utterance: Utterance, frame: int = 0, word: int = 0) -> Utterance:
    frames, quiet, words, complete = utterance
    last = frame + _WINDOW >= len(frames)
    stop = word + (2 * _WINDOW_WORDS if last else _WINDOW_WORDS)
    part = slice(frame, frame + _WINDOW)
    return Utterance(frames[part], quiet[part], words[word:stop], complete and last)


class UnitHMM(nn.Module):
    """`families` groups the units that sound alike, so that a rare or unseen one borrows from its group."""

    def __init__(self, emphasis: Float[Tensor, " dim"] | None = None) -> None:
        super().__init__()
        self.mixtures = Mixtures()
        self.register_buffer("emphasis", emphasis, persistent=False)  # a weight on each feature's evidence

    emphasis: Tensor | None

    @property
    def pause(self) -> int:
        """The pause's column. The garbage model's is the next."""
        return len(self.mixtures.means) - 1

    def _emphasise(self) -> None:
        if self.emphasis is not None:
            self.mixtures.precision = self.mixtures.precision * self.emphasis

    def emissions(self, utterances: Sequence[Utterance], scale: float, emphasised: bool = True) -> Ragged:
        """Log likelihoods, less each frame's best. Emphasis finds boundaries better, and tells units apart worse."""
        undo = None if emphasised or self.emphasis is None else self.emphasis.rsqrt()
        frames = Ragged.from_list([utterance.frames for utterance in utterances])
        quiet = torch.cat([utterance.quiet for utterance in utterances])
        result = frames.values.new_empty(len(quiet), self.pause + 2)

        def fill(part: Tensor, silent: Tensor, out: Tensor) -> None:
            scores = self.mixtures(part) if undo is None else self.mixtures(part * undo, self.mixtures.means * undo)
            scores.mul_(scale)
            scores -= scores.amax(1, keepdim=True)
            scores[:, -1].masked_fill_(silent, 0)
            out[:, :-1], out[:, -1] = scores, log_sum(scores, 1) - math.log(scores.shape[1])  # garbage is any state

        in_chunks(fill, frames.values, quiet, result, size=2048, row_bytes=24 * self.mixtures.weights.numel())
        return frames.with_values(result)

    @full_precision()
    def fit(self, frames: Float[Tensor, "frame dim"], columns: Tensor, families: Tensor, components: int = 1) -> Self:
        """Estimate from frames labelled with their column. Garbage frames are passed over."""
        known = columns <= STATES * len(families)
        self.mixtures.fit(frames[known], columns[known], state_families(families), components, _STRENGTH)
        self._emphasise()
        return self

    @full_precision()
    def flat_start(
        self, utterances: Sequence[Utterance], families: Int[Tensor, " unit"], guesses: Float[Tensor, "unit+1 dim"]
    ) -> Self:
        """Baum-Welch from rough `guesses` at each unit's mean, and then the pause's.

        Flattened likelihoods keep it from settling too soon. A pass costs frames times words, so once there is a rough
        model, long utterances are cut into phrases.
        """
        means = guesses.repeat_interleave(STATES, 0)[: 1 - STATES, None]
        self.mixtures.means, self.mixtures.weights = means, torch.ones_like(means[..., 0])
        self.mixtures.precision = torch.full_like(guesses[0], _GUESS_PRECISION)
        self._emphasise()
        self._baum_welch([_window(utterance) for utterance in utterances], families, 4)
        for _ in range(3):
            paths = zip(utterances, self.align(utterances, _FLUENT), strict=True)
            self._baum_welch([phrase for pair in paths for phrase in _phrases(*pair)], families, 4)
        return self

    def _baum_welch(self, utterances: Sequence[Utterance], families: Tensor, steps: int) -> None:
        states, stay = state_families(families), self_loops(len(families), families.device)
        batches = [[utterances[index] for index in batch] for batch in batches_that_fit(utterances, 5)]
        graphs = [word_graphs([Passage(*u[2:]) for u in batch], stay, _FLUENT).graphs for batch in batches]
        for _ in range(steps):
            sums = stay.new_zeros(len(states), utterances[0].frames.shape[1] + 1)
            squares = torch.zeros_like(sums[0, :-1])
            for batch, graph in zip(batches, graphs, strict=True):
                frames = Ragged.from_list([utterance.frames for utterance in batch])
                shares = occupancy(graph, self.emissions(batch, _FLAT_START_SCALE)).values[:, :-1]
                sums += shares.T @ with_ones(frames.values)
                squares += shares.sum(1) @ frames.values.square()
            self.mixtures.estimate(sums[:, None], squares, states, _STRENGTH)
            self._emphasise()

    @full_precision()
    def align(self, utterances: Sequence[Utterance], costs: Costs = Costs()) -> list[Path]:  # noqa: B008
        """The best path through each utterance's words, in memory that does not grow with its length."""
        parts: list[list[Path]] = [[] for _ in utterances]
        reached = dict.fromkeys(range(len(utterances)), (0, 0))  # frames and words that are settled
        while reached:
            items = list(reached)
            windows = [_window(utterances[item], *reached[item]) for item in items]
            for batch in batches_that_fit(windows, 2):
                for index, path in zip(batch, self._search([windows[i] for i in batch], costs), strict=True):
                    frame, word = reached.pop(item := items[index])
                    keep = len(path.hubs)
                    if frame + keep < len(utterances[item].frames):
                        # Keep what lies before the last word boundary, or pause, that had enough sound after it.
                        cuts = (path.opens_word | (path.words < 0))[: keep - _LOOKAHEAD].nonzero()[:, 0]
                        keep = max(int(cuts[-1]), _LOOKAHEAD)
                        reached[item] = frame + keep, word + int(path.hubs[keep])
                    path = path._replace(words=path.words + word * (path.words >= 0), hubs=path.hubs + word)
                    parts[item].append(Path(*(column[:keep] for column in path)))
        return [Path(*map(torch.cat, zip(*pieces, strict=True))) for pieces in parts]

    def _search(self, utterances: Sequence[Utterance], costs: Costs) -> list[Path]:
        stay = self_loops(self.pause // STATES, self.mixtures.means.device)
        graphs = word_graphs([Passage(*utterance[2:]) for utterance in utterances], stay, costs)
        emissions = self.emissions(utterances, _SEARCH_SCALE)
        states = viterbi(graphs.graphs, emissions)[0]
        entered = (states.values != states.values.roll(1)) | (states.steps() == 0)
        tables = graphs.graphs.columns, graphs.words, graphs.opens, graphs.opens_word, graphs.hubs
        columns, words, opens, opens_word, hubs = (table[states.owners, states.values] for table in tables)
        shortfall = -torch.stack([emissions.values[states.positions(), columns], emissions.values[:, -1]], 1)
        numbers = torch.stack([columns, words, opens & entered, opens_word & entered, hubs]).cpu()
        whole = *numbers[:2], *numbers[2:4].bool(), numbers[4], shortfall.cpu()
        return [Path(*item) for item in zip(*(rows.split(states.sizes) for rows in whole), strict=True)]


def _phrases(utterance: Utterance, path: Path) -> Iterator[Utterance]:
    """Cut an utterance every few seconds: in a pause if there is one near, else between words."""
    gaps, starts = path.words < 0, path.opens_word
    hubs, first = path.hubs.tolist(), 0
    while first + _PHRASE < len(hubs):
        stretch = slice(first + _PHRASE // 3, first + _PHRASE)
        depth = F.avg_pool1d(gaps[None, stretch].float(), 21, 1, 10)[0] * gaps[stretch] + 0.01 * starts[stretch]
        stop = stretch.stop - 1 - int(depth.flip(0).argmax())
        yield Utterance(
            utterance.frames[first:stop],
            utterance.quiet[first:stop],
            utterance.words[hubs[first] * bool(first) : hubs[stop]],
        )
        first = stop
    yield Utterance(
        utterance.frames[first:],
        utterance.quiet[first:],
        utterance.words[hubs[first] * bool(first) :],
        utterance.complete,
    )


def state_families(families: Int[Tensor, " unit"]) -> Int[Tensor, " state"]:
    """States at the same place in units of one family belong together. The pause stands alone."""
    states = (families[:, None] * STATES + torch.arange(STATES, device=families.device)).flatten()
    return torch.cat([states, states.new_full((1,), -1)])


def even_states(frames: Ragged, units: Ragged, bounds: Int[Tensor, "segment 2"], count: int) -> Int[Tensor, " frame"]:
    """Label the frames of segments: a first frame, then two halves. Unit -1 is garbage, and the rest is pause."""
    first, stop = bounds.minimum(frames.lengths[units.owners, None]).unbind(1)
    rows = ranges(first + frames.starts[units.owners], (stop - first).clamp(min=0))
    step, unit = rows.steps(), units.values[rows.owners]
    inside = STATES * unit + (step > 0) + (2 * step > rows.lengths[rows.owners])
    columns = torch.full((len(frames.values),), STATES * count, device=frames.device)
    columns[rows.values] = inside.where(unit >= 0, STATES * count + 1)
    return columns
