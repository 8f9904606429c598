"""Audio files and alignments to stored vectors. The peer's processes are already running; our decoders are not."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import praat_job
from joblib.externals.loky import get_reusable_executor
from race import OURS, NotMeasured, race

from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.resources import usable_cores
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SegmentFeatures

Clips = list[tuple[np.ndarray, np.ndarray]]


def mismatch(ours: Clips, theirs: Clips) -> float:
    """The largest median difference of any of the first 15 features, in its standard deviations."""
    pairs = []
    for (own_times, own), (other_times, other) in zip(ours, theirs, strict=True):
        _, here, there = np.intersect1d(own_times[:, 1].round(4), other_times[:, 1].round(4), return_indices=True)
        pairs.append([own[here, :15], other[there, :15]])
    own, other = np.hstack(pairs)
    return (np.nanmedian(abs(own - other), 0) / np.nanstd(other, 0)).max()


def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.speech:
        raise NotMeasured("give --speech")
    rows, frontend = read_manifest(options.speech), SegmentFeatures().to(options.device)
    audio, alignments = ([row.locate(getattr(row, name)) for row in rows] for name in ("path", "alignment"))
    processes = get_reusable_executor(usable_cores(), timeout=600, env={"OPENBLAS_NUM_THREADS": "1"})

    def ours() -> Clips:
        with tempfile.TemporaryDirectory() as folder:
            extracted = Workspace(Path(folder)).extract(frontend, rows)
            if len(extracted.keys()) < len(rows):
                raise NotMeasured("some recordings fail; `accent-torch check` lists them")
            return list(zip(*(extracted.store.read(extracted.results, c) for c in ("time", "vector")), strict=True))

    def peer() -> Clips:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder) / f"{number}.npz" for number in range(len(rows))]
            list(processes.map(praat_job.describe, audio, alignments, files))
            return [(stored["time"], stored["vector"]) for stored in map(np.load, files)]

    amount = sum(librosa.get_duration(path=path) for path in audio), "x real time"
    contestants = {OURS: ours, "Praat + librosa": peer}
    return [
        race("audio and alignments to vectors", contestants, ("difference in s.d.", mismatch, 0.05), options, amount)
    ]
