"""Time a trained aligner beside PocketSphinx, from the same decoded audio to phone times, on all cores.

    pip install pocketsphinx
    python scripts/aligner_speed.py corpus.csv aligner.ckpt

PocketSphinx gets a process for each core, with its model loaded before the clock starts.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pocketsphinx

from accent_torch.data.manifest import read_manifest
from accent_torch.media.audio import read_audio

decoders: list[pocketsphinx.Decoder] = []


def load_peer() -> None:
    decoders.append(pocketsphinx.Decoder(lm=None, bestpath=False, loglevel="FATAL"))


def peer(job: tuple[bytes, list[str]]) -> list[float]:
    """The start of each word, or nothing if it fails. Phone times take a second pass."""
    (decoder,), (audio, words) = decoders, job
    try:
        for prepare in (lambda: decoder.set_align_text(" ".join(words)), decoder.set_alignment):
            prepare()
            decoder.start_utt()
            decoder.process_raw(audio, full_utt=True)
            decoder.end_utt()
        return [word.start / 100 for word in decoder.get_alignment() if word.name[0] not in "<["]
    except RuntimeError:
        return []


def timed(name: str, seconds: float, work: Callable[[], list[list[float]]]) -> tuple[float, list[list[float]]]:
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        starts = work()
        rates.append(seconds / (time.perf_counter() - start))
    failed = sum(not words for words in starts)
    print(f"{name}: {statistics.median(rates):.0f} x real time ({min(rates):.0f} to {max(rates):.0f}), {failed} failed")
    return statistics.median(rates), starts


def main(manifest: Path, checkpoint: Path) -> None:
    import torch  # not at the top, since the peer's processes import this file

    from accent_torch.extraction.resources import usable_cores
    from accent_torch.model.checkpoint import read_aligner
    from accent_torch.ragged import Ragged

    aligner = read_aligner(checkpoint).to("cuda" if torch.cuda.is_available() else "cpu")
    rows = read_manifest(manifest)
    words = [aligner.dictionary.words(row.transcript) for row in rows]
    audio = {
        rate: [np.concatenate(list(read_audio(row.locate(row.path), rate, row.start, row.end))) for row in rows]
        for rate in {16_000, aligner.frames.sample_rate}
    }
    seconds = sum(map(len, audio[16_000])) / 16_000

    @torch.no_grad()
    def ours() -> list[list[float]]:
        cepstra = aligner.frames.cepstra(Ragged.from_arrays(audio[aligner.frames.sample_rate], aligner.device))
        found = aligner(cepstra, words)
        return [r["time"][r["opens_word"] & (r["word"] >= 0), 0].tolist() if isinstance(r, dict) else [] for r in found]

    print(f"{len(rows)} recordings, {seconds:.0f} s, {usable_cores()} cores, {aligner.device}")
    our_rate, our_starts = timed("accent-torch", seconds, ours)
    jobs = [((x.clip(-1, 1) * 32767).astype("<i2").tobytes(), w) for x, w in zip(audio[16_000], words, strict=True)]
    with multiprocessing.get_context("spawn").Pool(usable_cores(), load_peer) as pool:
        pool.map(peer, jobs[: usable_cores()], 1)
        peer_rate, peer_starts = timed("PocketSphinx", seconds, lambda: pool.map(peer, jobs, 1))
    gaps = [np.subtract(a, b) for a, b in zip(our_starts, peer_starts, strict=True) if len(a) == len(b)]
    print(f"{our_rate / peer_rate:.1f} x; word starts differ by a median of {np.median(abs(np.hstack(gaps))):.3f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
