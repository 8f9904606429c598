"""For each speaker left out and each phone: drop features one by one down to 20, fit an LDA, and score the speaker."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
from joblib.externals.loky import get_reusable_executor
from race import OURS, race
from selection_job import held_out_scores

from accent_torch.benchmark.problems import Segments
from accent_torch.extraction.resources import usable_cores

SPEAKERS, PHONES, KEPT = 30, 5, 20


def run(options: Namespace) -> list[dict[str, Any]]:
    segments = Segments.generate(SPEAKERS, PHONES, options.device)
    processes = get_reusable_executor(usable_cores(), timeout=600, env={"OPENBLAS_NUM_THREADS": "1"})
    job = partial(held_out_scores, [part.cpu().numpy() for part in segments], KEPT)
    contestants = {
        OURS: lambda: segments.leave_each_speaker_out(KEPT).cpu().numpy(),
        "scikit-learn, refitting": lambda: np.concatenate(list(processes.map(job, range(SPEAKERS)))),
    }
    agreement = "log posterior error", lambda ours, theirs: abs(ours - theirs).max(), 1e-4
    return [race("selection and leave-one-speaker-out LDA", contestants, agreement, options)]
