"""The four convolutional descriptors of difference images that are already in memory."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import descriptor_jobs as jobs
import numpy as np
import torch
from joblib.externals.loky import get_reusable_executor
from race import OURS, race

from accent_torch.benchmark.problems import differences
from accent_torch.benchmark.stages import descriptor
from accent_torch.extraction.resources import usable_cores
from accent_torch.ops.precision import full_precision


def error(ours: torch.Tensor, theirs: np.ndarray) -> float:
    return np.abs(ours.cpu().numpy() - theirs).mean() / np.abs(theirs).mean()


@full_precision()
def run(options: Namespace) -> list[dict[str, Any]]:
    rois, cores = differences(65_536 if options.device.type == "cuda" else 4096, options.device), usable_cores()
    array = rois.cpu().numpy()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as threads:
        np.save(file := Path(folder) / "rois.npy", array)
        processes = get_reusable_executor(cores, timeout=600, env={"OPENBLAS_NUM_THREADS": "1"})
        parts = [slice(first, first + 128) for first in range(0, len(array), 128)]

        def in_threads(job: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return np.concatenate(list(threads.map(lambda part: job(array[part]), parts)))

        def in_processes(job: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return np.concatenate(list(processes.map(partial(jobs.from_file, job, file), parts)))

        peers = {
            "dct": {"SciPy": partial(in_threads, jobs.dct)},
            "dwt": {"PyWavelets": partial(in_threads, jobs.dwt)},
            "lbp": {"scikit-image": partial(in_processes, jobs.lbp)},
            "hog": {"scikit-image": partial(in_processes, jobs.hog)},
        }
        agreement, amount = ("relative error", error, 2e-3), (len(rois), "frames/s")
        return [
            race(name, {OURS: partial(descriptor(name, rois), rois)} | peer, agreement, options, amount)
            for name, peer in peers.items()
        ]
