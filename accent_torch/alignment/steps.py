"""Give rows their phones: transcribe those without a transcript, train an aligner, and align. Each step is stored."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from accent_torch.alignment.aligner import COLUMNS, MIN_TRAINING_SECONDS, Aligner
from accent_torch.alignment.recogniser import Transcriber
from accent_torch.alignment.second_opinion import confirmed
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.passes import End, Pass
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.files import is_writable, write_file
from accent_torch.media.batches import MediaBatch
from accent_torch.media.pieces import Piece
from accent_torch.ops.cepstra import FRAMES_PER_SECOND
from accent_torch.ragged import Ragged
from accent_torch.store.shards import Arrays, Store, digest_of

_NO_ALIGNER = Failure(
    "no alignment",
    "the model's aligner has no lexicon in the phone set of its training data; give alignments, or fit again with "
    "--model.aligner.lexicon",
)


def transcribe(workspace: Workspace, aligner: Aligner, rows: Sequence[Row]) -> list[Row]:
    """Fill in the transcript, or the failure, of each row that has neither an alignment nor a transcript."""
    rows = list(rows)
    bare = [index for index, row in enumerate(rows) if not (row.alignment or row.transcript or row.failure)]
    if not bare:
        return rows
    # The aligner needs these frames anyway, and unreadable files alone are then no reason to fetch a recogniser.
    readable = workspace.extract(aligner.frames, [rows[index] for index in bare], description="Reading")
    if readable.keys():
        transcriber = Transcriber(workspace.resources.recogniser, aligner.language).to(aligner.device)
        readable = workspace.extract(transcriber, readable.rows_with_failures(), description="Transcribing")
    for index, row, result in zip(bare, readable.rows_with_failures(), readable.results, strict=True):
        text = "" if isinstance(result, Failure) else readable.store.read([result], "text")[0].tobytes().decode()
        rows[index] = row._replace(transcript=text.strip(), recognised=True)
    return rows


def _weights(aligner: Aligner) -> bytes:
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in aligner.state_dict().items()})


def _training_sample(workspace: Workspace, aligner: Aligner, rows: Sequence[Row]) -> tuple[Extracted, int]:
    """Rows that take each speaker in turn until they hold enough audio, and their number of frames."""
    turns: Counter[str] = Counter()
    order: list[tuple[int, int, Row]] = []
    for row in sorted(
        (row for row in rows if not row.failure),
        key=lambda row: digest_of([row.speaker, row.start]),
    ):
        turns[row.speaker] += 1
        order.append((turns[row.speaker], len(order), row))
    candidates, wanted = [row for *_, row in sorted(order)], aligner.minutes * 60 * FRAMES_PER_SECOND
    count = 16
    while True:
        sample = workspace.extract(aligner.frames, candidates[:count], description="Reading for the aligner")
        chosen, frames = [], 0
        for index, key in sample.keys().items():
            if frames < wanted:
                chosen.append(index)
                frames += sample.store.entries[key]["cepstra"].rows
        if frames >= wanted or count >= len(candidates):
            return sample.take(chosen), frames
        count = round(count * min(1.2 * wanted / max(frames, 1), 100)) + 1


def _allowed(aligner: Aligner, rows: Sequence[Row]) -> list[Row]:
    allowed = [
        row
        for row in rows
        if (not aligner.speakers or row.speaker in aligner.speakers)
        and (not aligner.labels or row.label in aligner.labels)
    ]
    if not allowed:
        raise InputError("No training row has one of the aligner's `speakers` and `labels`.")
    return allowed


@torch.no_grad()
def train_aligner(workspace: Workspace, aligner: Aligner, rows: Sequence[Row]) -> None:
    """Fit it on those of the rows that its settings allow, unless the store has the result of doing just that."""
    sample, frames = _training_sample(workspace, aligner, _allowed(aligner, rows))
    keys = list(sample.keys().values())
    transcripts = [[] if row.alignment else aligner.dictionary.words(row.transcript) for row in sample.rows]
    aligner.inventory = aligner.inventory[:0]
    if not keys:
        return
    if not any(row.alignment for row in sample.rows):
        if not any(aligner.dictionary.pronunciations(word) for words in transcripts for word in words):
            raise InputError("The lexicon has none of the transcripts' words. Give one with --model.aligner.lexicon.")
        if frames < MIN_TRAINING_SECONDS * FRAMES_PER_SECOND:
            raise InputError(
                f"{frames / FRAMES_PER_SECOND:.0f} s of audio is too little to train an aligner, which needs "
                f"{MIN_TRAINING_SECONDS} s. Add recordings or, with `align`, give a saved aligner as --ckpt_path."
            )
    lexicon = hashlib.sha256(aligner.entries.cpu().numpy().tobytes()).hexdigest()
    name = digest_of([aligner.describe(), aligner.revision, lexicon, keys, transcripts])
    places = [root / "aligners" / f"{name}.safetensors" for root in filter(None, (workspace.root, workspace.spare))]
    if not workspace.rank and not any(map(_stored_weights, places)):
        with workspace.progress("Training the aligner", 1) as advance:
            batch = {c: Ragged.from_arrays(sample.store.read(keys, c), aligner.device) for c in aligner.frames.stored}
            aligner.fit(batch, transcripts)
            file, weights = places[0 if is_writable(places[0].parent) else -1], _weights(aligner)
            write_file(file, weights)
            write_file(file.with_suffix(".sha256"), hashlib.sha256(weights).hexdigest())
            advance()
    workspace.gather(None)
    aligner.load_state_dict(safetensors.torch.load(next(filter(None, map(_stored_weights, places)))))


def _stored_weights(file: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        content = file.read_bytes()
        if file.with_suffix(".sha256").read_bytes() == hashlib.sha256(content).hexdigest().encode():
            return content
    return None


@dataclass
class _Utterance(Piece):
    cepstra: np.ndarray
    words: list[str]
    trusted: bool

    uploaded = ("cepstra",)

    @property
    def nbytes(self) -> int:
        return 14 * self.cepstra.nbytes  # with the deltas; the search takes the utterances in groups that fit


class _AlignmentPass(Pass):
    """Its pieces are stored cepstra."""

    def __init__(self, aligner: Aligner, frames: Extracted, store: Store, heard: Collection[int] = ()) -> None:
        super().__init__(frames.rows, store, aligner.device)
        self.aligner, self.frames, self.heard = aligner, frames, heard

    def events(self) -> AbstractContextManager[Iterator[tuple[int, Any]]]:
        return nullcontext((index, event) for index in self.share for event in self._events(index))

    def _events(self, index: int) -> Iterator[_Utterance | End]:
        row, frames = self.rows[index], self.frames.results[index]
        key = digest_of([str(frames), row.transcript, trusted := row.recognised or index in self.heard])
        failure = frames if isinstance(frames, Failure) else self.store.failures.get(key)
        failure = failure if failure is frames or (failure and failure.lasting) else None
        if not (failure := failure if failure or self.aligner.fitted else _NO_ALIGNER) and not self.store.has(
            key, COLUMNS
        ):
            cepstra = self.frames.store.read([str(frames)], "cepstra")[0]
            yield _Utterance(cepstra, self.aligner.dictionary.words(row.transcript), trusted)
        yield End(key, key, failure)

    def compute(self, batch: MediaBatch, states: Sequence[None]) -> tuple[Sequence[Arrays | Failure], Sequence[None]]:
        found = self.aligner(batch["cepstra"], [p.words for p in batch.pieces], [p.trusted for p in batch.pieces])
        pairs = zip(found, batch.rows, strict=True)
        return [
            own if isinstance(own, Failure) else own | {"time": own["time"] + row.start} for own, row in pairs
        ], states


def align(workspace: Workspace, aligner: Aligner, rows: Sequence[Row]) -> Extracted:
    """Align rows that have transcripts. Times in the results count from the start of the file."""
    frames = workspace.extract(aligner.frames, rows, description="Reading")
    weights = hashlib.sha256(_weights(aligner)).hexdigest()
    store = workspace.store(aligner.describe() | {"revision": aligner.revision, "weights": weights})
    aligned = workspace.run(_AlignmentPass(aligner, frames, store), "Aligning")
    if heard := confirmed(workspace, aligner, aligned):
        return workspace.run(_AlignmentPass(aligner, frames, store, heard), "Aligning")
    return aligned


def with_phones(workspace: Workspace, aligner: Aligner, rows: Sequence[Row], required: bool) -> list[Row]:
    """Point each row without an alignment to an automatic one. Where there is none, it fails if one is `required`."""
    rows = list(rows)
    if bare := [index for index, row in enumerate(rows) if not row.alignment]:
        aligned = align(workspace, aligner, [rows[index] for index in bare])
        for index, (row, result) in zip(bare, aligned.outcomes(), strict=True):
            if not isinstance(result, Failure):
                rows[index] = row._replace(aligned=f"{aligned.store.folder.name}/{result}")
            elif required:
                rows[index] = row._replace(failure=result)
    return rows


def some_phones(
    workspace: Workspace, aligner: Aligner, rows: Sequence[Row]
) -> dict[str, Sequence[tuple[float, float, int]]]:
    """By id, the phones of as many rows as the aligner would train on, taking those that cost least."""
    allowed = _allowed(aligner, [row for row in rows if row.split != "validation"])
    for chosen in (lambda row: row.alignment, lambda row: row.alignment or row.transcript, lambda row: True):
        sample, frames = _training_sample(workspace, aligner, list(filter(chosen, allowed)))
        if frames >= aligner.minutes * 60 * FRAMES_PER_SECOND / 4:
            break
    if not all(row.alignment for row in sample.rows):
        train_aligner(workspace, aligner, spoken := transcribe(workspace, aligner, sample.rows))
        sample = workspace.extract(aligner.frames, with_phones(workspace, aligner, spoken, True), description="Reading")
    found: dict[str, Sequence[tuple[float, float, int]]] = {}
    for index, key in sample.keys().items():
        (codes,), (bounds,), row = (
            sample.store.read([key], "phone"),
            sample.store.read([key], "bounds"),
            sample.rows[index],
        )
        found[row.id] = tuple(zip(*(row.start + bounds.T / FRAMES_PER_SECOND).tolist(), codes.tolist(), strict=True))
    return found
