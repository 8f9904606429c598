"""One fold of `evaluate` with the head of `phonetic-paper`: choose each phone's features, fit its LDA, and score."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
from joblib.externals.loky import get_reusable_executor
from race import OURS, race
from selection_job import phone_scores

from accent_torch.benchmark.problems import Segments
from accent_torch.extraction.resources import usable_cores

SPEAKERS, PHONES = 30, 39


def run(options: Namespace) -> list[dict[str, Any]]:
    segments = Segments.generate(SPEAKERS, PHONES, options.device)
    vectors, labels, folds = (part.cpu().numpy() for part in segments)
    processes = get_reusable_executor(usable_cores(), timeout=600, env={"OPENBLAS_NUM_THREADS": "1"})
    job = partial(phone_scores, labels=labels, folds=folds)
    contestants = {
        OURS: lambda: segments.fit_and_score().cpu().numpy(),
        "scikit-learn": lambda: np.stack(list(processes.map(job, vectors.swapaxes(0, 1))), 1),
    }
    agreement = "log posterior error", lambda ours, theirs: abs(ours - theirs).max(), 1e-4
    return [race("feature selection and an LDA for each phone", contestants, agreement, options)]
