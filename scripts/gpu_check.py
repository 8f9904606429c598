"""Run the device tests, compare every recipe with the CPU, and time every stage, on generated data.

The steps run in a worker process, which is replaced after a failure, since a CUDA error spoils its process.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOLERANCE = 0.1  # of a probability: the networks' half precision moves the features, and those the solved heads


class Skipped(Exception):
    pass


def start_worker(on_standin: bool) -> None:
    if on_standin:
        import_module("standin").pose_as_cuda("accent_torch")


def prepare(folder: Path, small: bool) -> tuple[str, list[str], list[str]]:
    """Write the corpus and an encoder. Returns the machine, the recipes and the stages."""
    from support import write_encoder

    from accent_torch.benchmark.machine import describe_machine, summarise_machine
    from accent_torch.benchmark.stages import STAGES
    from accent_torch.cli.recipes import shipped_recipes
    from accent_torch.data.synthetic import write_corpus
    from accent_torch.extraction.resources import choose_device

    machine = summarise_machine(describe_machine(choose_device("gpu")))
    write_corpus(folder / "corpus", speakers=10 if small else 16)
    write_encoder(folder / "encoder")
    return machine, list(shipped_recipes()), [*STAGES, "encoder", "aligner"]


def device_tests(folder: Path, small: bool) -> str:
    runner = ["standin"] * ("standin" in sys.modules)
    paths = ["tests/ops/test_descriptors.py"] if small else ["tests", "--ignore=tests/on_standin"]
    command = [sys.executable, "-m", *runner, "pytest", "-q", "-k", (runner or ["cuda"])[0], "--tb=short", *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, timeout=150)
    if done.returncode:
        raise AssertionError(done.stdout[-6000:] + done.stderr[-2000:])
    return done.stdout.strip().rpartition("\n")[2]


def compare_recipe(folder: Path, small: bool, name: str) -> str:
    """Fitted and applied on the GPU, against the same on the CPU in float32."""
    from support import read_csv, records, run, write_records

    from accent_torch.benchmark.recipes import has_encoder
    from accent_torch.cli.benchmark import load_recipe

    rows, found = records(folder / "corpus/manifest.csv"), []
    parts = rows[: -4 : 1 + small], rows[-4:]  # each speaker has two rows
    learnt, unseen = (write_records(folder / f"{n}.csv", part) for n, part in enumerate(parts))
    settings = {"model_frontend_model": folder / "encoder"} if has_encoder(load_recipe(name)) else {}
    training = {"trainer_max_epochs": 1, "model.encoder_training.steps_per_epoch": 2}
    settings |= training if name == "phonetic-tuned" else {}
    for kind, precision in (("cpu", {"trainer_precision": 32}), ("gpu", {})):
        options = {
            "trainer_accelerator": kind,
            "trainer_enable_progress_bar": False,
            "data_store": folder / kind,
            **precision,
        }
        with redirect_stdout(io.StringIO()):
            assert run("fit", config=name, data_manifest=learnt, out=folder, **settings, **options) == 0
            assert (
                run("predict", ckpt_path=folder / "model.ckpt", data_manifest=unseen, out=folder / "p.csv", **options)
                == 0
            )
        found.append([float(row["p_synthetic-wide"]) for row in read_csv(folder / "p.csv")])
    gap = max(abs(ours - theirs) for ours, theirs in zip(*found, strict=True))
    assert gap <= TOLERANCE, f"the CPU gives {found[0]}, and the GPU {found[1]}"
    return f"probabilities within {gap:.1g} of the CPU's"


def _require_tracker() -> None:
    from accent_torch.errors import InputError
    from accent_torch.networks.face_weights import face_weights

    try:
        face_weights()
    except InputError:
        raise Skipped("the face tracker's weights are not here; set ACCENT_TORCH_FACE_MODELS") from None


def compare_tracker(folder: Path, small: bool) -> str:
    import numpy as np
    from support import features

    from accent_torch.data.manifest import read_manifest
    from accent_torch.extraction.resources import choose_device
    from accent_torch.frontends import MouthFeatures

    _require_tracker()
    rows = [row._replace(landmarks="", end=1.0) for row in read_manifest(folder / "corpus/manifest.csv")[:2]]
    exact = features(MouthFeatures(), rows, ["landmarks"])
    found = features(MouthFeatures().to(choose_device()), rows, ["landmarks"], precision=None)
    gap = max(np.abs(a["landmarks"] - b["landmarks"]).mean() for a, b in zip(found, exact, strict=True))
    assert gap < 0.2, f"the points differ by a mean {gap} pixels"
    return f"points within a mean {gap:.1g} pixels of the CPU's"


def compare_nvdec(folder: Path, small: bool) -> str:
    if not find_spec("PyNvVideoCodec") or "standin" in sys.modules:
        raise Skipped("PyNvVideoCodec is not installed")
    import numpy as np
    from support import write_video

    from accent_torch.data.manifest import Row
    from accent_torch.extraction.resources import choose_device
    from accent_torch.media.nvdec import GPUDecoder
    from accent_torch.media.video import VideoReader

    noise = np.random.default_rng(0).integers(256, size=(480, 640), dtype="u1")
    row = Row("", str(write_video(folder / "h264.mp4", [np.roll(noise, n) for n in range(250)], crf=30)))
    decoder = GPUDecoder(reader := VideoReader(25, False), 60, import_module("PyNvVideoCodec"), choose_device())
    with warnings.catch_warnings(action="error", category=UserWarning):  # falling back to a process is a failure here
        for _ in range(2):  # the second time, with the same decoder
            start, pieces = time.perf_counter(), list(decoder.read(row))
            seconds = time.perf_counter() - start
            for piece, expected in zip(pieces, reader(row), strict=True):
                np.testing.assert_array_equal(piece.luma.cpu(), expected.luma)
                np.testing.assert_array_equal(piece.chroma.cpu(), expected.chroma)
    return f"the pixels of FFmpeg, at {250 / seconds:,.0f} frames/s on one thread"


def _encoder_work(folder: Path, small: bool, device):
    """whisper-small's shape with random weights, on windows of 4 to 20 s that are on the device."""
    import numpy as np
    import transformers

    from accent_torch.benchmark.stages import Work
    from accent_torch.data.manifest import Row
    from accent_torch.frontends import SpeechEncoder
    from accent_torch.media.batches import MediaBatch
    from accent_torch.media.waveforms import Window

    if not small:
        sizes = {"encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072, "decoder_layers": 0}
        config = transformers.WhisperConfig(d_model=768, **sizes)
        transformers.WhisperModel(config).save_pretrained(folder / "whisper-small")
    lengths, random = np.linspace(4, 20, 4 if small else 256), np.random.default_rng(0)
    noises = [random.standard_normal(int(seconds * 16_000), np.float32) for seconds in lengths]
    windows = [Window(noise, 0, np.zeros((0, 2)), np.zeros(0, int)) for noise in noises]
    batch = MediaBatch([Row("", "")] * len(windows), list(enumerate(windows)), device).upload()
    model = str(folder / ("encoder" if small else "whisper-small"))
    encoder = SpeechEncoder(model, segments=False, pauses=True).to(device)  # noise would all count as a pause
    return Work(lambda: encoder(batch, [None] * len(windows), ["frames:83%"]), lengths.sum(), "s of audio")


def _aligner_work(folder: Path, small: bool, device):
    """40 recordings of about 25 s, from cepstra on the device."""
    from support import with_transcripts

    from accent_torch.alignment.aligner import Aligner
    from accent_torch.alignment.steps import train_aligner
    from accent_torch.benchmark.stages import Work
    from accent_torch.data.manifest import read_manifest
    from accent_torch.extraction.workspace import Workspace
    from accent_torch.ragged import Ragged

    spoken, lexicon = with_transcripts(folder / "corpus/manifest.csv", folder)
    aligner, rows = Aligner(str(lexicon)).to(device), read_manifest(folder / "corpus/manifest.csv")
    train_aligner(workspace := Workspace(folder / "gpu"), aligner, rows)
    frames, joined, count = workspace.extract(aligner.frames, rows), *((1, 2) if small else (7, 40))
    cepstra = Ragged.from_arrays(frames.store.read(frames.results[:joined], "cepstra") * count, device).values
    words = [word for row in spoken[:joined] for word in aligner.dictionary.words(row["transcript"])]
    batch = Ragged.of(cepstra, [len(cepstra) // count] * count)
    return Work(lambda: aligner(batch, [words] * count), len(cepstra) / 100, "s of audio")


def time_stage(folder: Path, small: bool, name: str) -> str:
    import torch

    from accent_torch.benchmark.stages import STAGES, Setting
    from accent_torch.benchmark.timing import measure
    from accent_torch.data.manifest import read_manifest
    from accent_torch.extraction.resources import choose_device
    from accent_torch.ops.precision import full_precision

    device, rows = choose_device(), read_manifest(folder / "corpus/manifest.csv")
    if name.startswith("face-"):
        _require_tracker()
    with torch.no_grad(), full_precision():
        own = {"encoder": _encoder_work, "aligner": _aligner_work}.get(name)
        work = own(folder, small, device) if own else STAGES[name](Setting(lambda: rows, device, not small))
        timing = measure(work.run, device, 1 if small else 3)
    if "standin" in sys.modules:
        return f"{work.amount:,.0f} {work.unit} | ran on the stand-in, so not timed | "
    rate = work.amount / timing.quartiles[1]
    return f"{work.amount:,.0f} {work.unit} | {rate:,.0f} a second | {timing.peak_device_mb:,.0f} MB"


class Steps:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.worker, self.failed = options, folder, None, 0
        self.deadline = time.monotonic() + 60 * options.minutes

    def run(self, step, *arguments, share: float = 0.15):
        """Its result, or why there is none. It may take this share of the whole time."""
        seconds = min(60 * self.options.minutes * share, self.deadline - time.monotonic())
        context = multiprocessing.get_context("spawn")
        try:
            if seconds <= 0:
                raise TimeoutError
            self.worker = self.worker or ProcessPoolExecutor(1, context, start_worker, (self.options.standin,))
            return self.worker.submit(step, self.folder, self.options.small, *arguments).result(seconds)
        except Exception as error:
            if type(error).__name__ == "Skipped":
                return f"skipped: {error}"
            traceback.print_exception(error)
            for child in multiprocessing.active_children():
                child.kill()
            self.worker, self.failed = None, self.failed + 1
            return f"FAILED ({type(error).__name__})"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true", help="small inputs, and few of the tests")
    parser.add_argument("--standin", action="store_true", help="run on the tests' stand-in device, which times nothing")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="names from the tables")
    parser.add_argument("--minutes", type=float, default=7.5, help="steps that have not ended by then fail")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    os.environ.pop("ACCENT_TORCH_TEST_DATA", None)
    with tempfile.TemporaryDirectory() as folder:
        steps = Steps(options, Path(folder))
        if isinstance(prepared := steps.run(prepare, share=0.25), str):
            return 1
        machine, recipes, stages = prepared
        print(f"{machine}\n\n| check | result |\n|---|---|", flush=True)

        def row(name: str, step, *arguments, **limits) -> None:
            if not options.only or name in options.only:
                print(f"| {name} | {steps.run(step, *arguments, **limits)} |", flush=True)

        row("tests", device_tests, share=0.35)
        for name in recipes:
            row(name, compare_recipe, name)
        row("tracker", compare_tracker)
        row("nvdec", compare_nvdec)
        print("\n| stage | input | rate | peak memory |\n|---|---|---|---|", flush=True)
        for name in stages:
            row(name, time_stage, name)
    print(f"\n{steps.failed} failed." if steps.failed else "\nNothing failed.")
    return int(steps.failed > 0)


if __name__ == "__main__":
    sys.exit(main())
