"""Video files to stored descriptors: both as whole commands, and ours also in a process that is already running."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from race import OURS, NotMeasured, race

from accent_torch import open_store
from accent_torch.benchmark.stages import STAGES, Setting
from accent_torch.data.manifest import read_manifest
from accent_torch.extraction.resources import usable_cores
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import MouthFeatures
from accent_torch.ops.mouth_roi import MouthROI

Clips = list[dict[str, np.ndarray]]


def mismatch(ours: Clips, theirs: Clips) -> float:
    """One minus the correlation of the descriptors of the frames that both have, which must be nearly all."""
    pairs = []
    for own, other in zip(ours, theirs, strict=True):
        _, here, there = np.intersect1d(own["time"].round(3), other["time"].round(3), return_indices=True)
        pairs.append([own["dct"][here].ravel(), other["dct"][there].ravel()])
        if len(here) < 0.9 * max(len(own["time"]), len(other["time"])):
            return np.inf
    return 1 - np.corrcoef(np.hstack(pairs))[0, 1]


def run(options: Namespace) -> list[dict[str, Any]]:
    if not (options.video and options.mediapipe):
        raise NotMeasured("give --video and --mediapipe")
    rows, roi = read_manifest(options.video), MouthROI()
    mesh = {name: getattr(roi, name).tolist() for name in ("rigid", "template", "corners", "triangles")}
    mesh |= {"points": roi.from_468.tolist(), "lips": 16, "vertices": 34}
    job = {"files": [str(row.locate(row.path)) for row in rows], "frame_rate": options.frame_rate, "mesh": mesh}

    def ours(*settings: str) -> Clips:
        with tempfile.TemporaryDirectory() as store:
            command = ["extract", "--config", "visual-paper", "--data.manifest", str(options.video), "--out", store]
            command += [f"--model.frontend.frame_rate={options.frame_rate}", "--model.frontend.trim_silence=false"]
            subprocess.run([sys.executable, "-m", "accent_torch", *command, *settings], check=True, capture_output=True)
            features = open_store(store)
            return [{name: np.array(features[row.id][name]) for name in ("time", "dct")} for row in rows]

    def peer() -> Clips:
        with tempfile.TemporaryDirectory() as out:
            (file := Path(out) / "job.json").write_text(json.dumps(job | {"out": out, "processes": usable_cores()}))
            environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": ""}
            command = [options.mediapipe, str(Path(__file__).with_name("mediapipe_job.py")), str(file)]
            subprocess.run(command, check=True, capture_output=True, env=environment)
            return [dict(np.load(Path(out) / f"{number}.npz")) for number in range(len(rows))]

    frontend = MouthFeatures(options.frame_rate, trim_silence=False).to(options.device)

    def running() -> int:
        with tempfile.TemporaryDirectory() as store:
            extracted = Workspace(Path(store)).extract(frontend, rows, ["dct"])
            return sum(map(len, extracted.store.read(list(extracted.keys().values()), "frame_time")))

    frames, decoded = running(), STAGES["frames-to-descriptors"](Setting(lambda: rows, options.device, True))
    peers, amount = {"MediaPipe + OpenCV + SciPy": peer}, (frames, "frames/s")
    agreement = "1 - correlation", mismatch, 0.2
    sparse = partial(ours, "--model.frontend.mesh_interval=8")
    return [
        race("video files to descriptors", {OURS: ours} | peers, agreement, options, amount),
        race("the same, once running", {OURS: running}, None, options, amount),
        race("decoded frames to descriptors", {OURS: decoded.run}, None, options, (decoded.amount, "frames/s")),
        race("video files, with a mesh for every eighth frame", {OURS: sparse} | peers, agreement, options, amount),
    ]
