"""Files to transcripts, as `fit` and `align` need for bare audio. Word error is against the manifest's transcripts.

faster-whisper runs in its fastest way: greedy, in int8 on a CPU, and with no speech detector or timestamps. It batches
only within one signal, so it gets all recordings end to end, and the places at which we cut them.
"""

import re
import tempfile
from argparse import Namespace
from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import ctranslate2
import faster_whisper
import librosa
import numpy as np
from race import OURS, NotMeasured, race
from torchaudio.functional import edit_distance

from accent_torch.alignment.recogniser import Transcriber
from accent_torch.data.manifest import Row, read_manifest
from accent_torch.extraction.resources import Resources, usable_cores
from accent_torch.extraction.workspace import Workspace
from accent_torch.networks.pretrained import RATE

_CHANCE = 0.05  # rounding alone moves the word error of a few dozen clips by some points
_DIGITS = dict(zip("0123456789", "zero one two three four five six seven eight nine".split(), strict=True))


def word_error(rows: Sequence[Row], texts: Sequence[str]) -> float:
    def words(text: str) -> list[str]:
        return [_DIGITS.get(word, word) for word in re.findall(r"[\w']+", text.lower())]

    said = [words(row.transcript) for row in rows]
    return sum(map(edit_distance, said, map(words, texts))) / sum(map(len, said))


def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.transcribed:
        raise NotMeasured("give --transcribed")
    on_gpu, transcriber = options.device.type == "cuda", Transcriber(Resources().recogniser).to(options.device)
    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(str(transcriber.folder), copy_files=["tokenizer.json"])
        converter.convert(folder, force=True)
        settings = {"compute_type": "float16"} if on_gpu else {"compute_type": "int8", "cpu_threads": usable_cores()}
        model = faster_whisper.WhisperModel(folder, options.device.type, **settings)
    pipeline = faster_whisper.BatchedInferencePipeline(model)
    return [_race(manifest, transcriber, pipeline, options) for manifest in options.transcribed]


def _race(manifest: Path, transcriber: Transcriber, pipeline: Any, options: Namespace) -> dict[str, Any]:
    rows, errors = [row for row in read_manifest(manifest) if row.transcript], {}
    lengths = [[len(excerpt.samples) for excerpt in transcriber.reader()(row)] for row in rows]
    edges = np.cumsum([0, *np.concatenate(lengths)]) / RATE
    clips = [{"start": start, "end": end} for start, end in pairwise(edges)]
    ends = np.cumsum([sum(own) for own in lengths])
    most_tokens = 10 + round(7 * np.diff(edges).max())  # our own limit, which ends its loops early

    def ours() -> float:
        with tempfile.TemporaryDirectory() as store:
            heard = Workspace(Path(store)).extract(transcriber, rows)
            texts = {at: heard.store.read([key], "text")[0].tobytes().decode() for at, key in heard.keys().items()}
        errors[OURS] = word_error(rows, [texts.get(at, "") for at in range(len(rows))])
        return errors[OURS]

    def peer() -> float:
        signals = [librosa.load(row.locate(row.path), sr=RATE)[0] for row in rows]
        whole = np.concatenate([np.resize(own, sum(sizes)) for own, sizes in zip(signals, lengths, strict=True)])
        size, texts = 32 if options.device.type == "cuda" else 8, [""] * len(rows)
        settings = {"beam_size": 1, "clip_timestamps": clips, "batch_size": size, "max_new_tokens": most_tokens}
        for segment in pipeline.transcribe(whole, "en", **settings)[0]:
            texts[bisect(ends, (segment.start + segment.end) / 2 * RATE)] += segment.text
        errors["faster-whisper"] = word_error(rows, texts)
        return errors["faster-whisper"]

    contestants, excess = {OURS: ours, "faster-whisper": peer}, ("excess word error", float.__sub__, _CHANCE)
    record = race(f"transcribing {manifest.name}", contestants, excess, options, (edges[-1], "x real time"))
    print("  word error: " + ", ".join(f"{name} {error:.1%}" for name, error in errors.items()))
    return record | {"word_error": errors}
