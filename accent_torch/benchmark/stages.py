"""Each stage alone, on input that is already in memory. A stage builds its input, and returns the work to time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from accent_torch.benchmark import problems
from accent_torch.benchmark.training_step import TrainingStep
from accent_torch.data.manifest import VIDEO_SUFFIXES, Row
from accent_torch.errors import InputError, ItemError
from accent_torch.estimators.kmeans import kmeans
from accent_torch.estimators.pca import PCA
from accent_torch.extraction.resources import Resources, usable_cores
from accent_torch.frontends import MouthFeatures, SegmentFeatures
from accent_torch.media.batches import MediaBatch
from accent_torch.media.decoder import Decoder, Reader
from accent_torch.media.prefetch import interleaved
from accent_torch.media.video import VideoPiece
from accent_torch.media.waveforms import FramesReader
from accent_torch.networks.face_weights import face_weights
from accent_torch.networks.faces import Frames
from accent_torch.networks.tracker import FaceTracker
from accent_torch.ops.descriptors import DESCRIPTORS
from accent_torch.ops.precision import native_dtype
from accent_torch.ragged import Ragged


class Setting(NamedTuple):
    rows: Callable[[], Sequence[Row]]  # a corpus is generated only for the stages that ask for it
    device: torch.device
    large: bool

    def size(self, small: int, large: int) -> int:
        """A large batch for a GPU is 16 times that for a CPU."""
        return large * (16 if self.device.type == "cuda" else 1) if self.large else small


class Work(NamedTuple):
    run: Callable[[], object]
    amount: float
    unit: str


def videos(rows: Sequence[Row]) -> list[Row]:
    if not (found := [row for row in rows if Path(row.path).suffix.lower() in VIDEO_SUFFIXES]):
        raise InputError("the corpus has no video")
    return found


def _decoding(rows: Sequence[Row], reader: Reader, size_of: Callable[[Any], float], unit: str) -> Work:
    """In a process for each core, as in extraction, their start included."""

    def sizes(index: int, decoder: Decoder) -> Any:
        with suppress(ItemError):
            yield from map(size_of, decoder.read(rows[index]))

    def run() -> float:
        decoders = [Decoder(reader, Resources.timeout) for _ in range(usable_cores())]
        with interleaved(range(len(rows)), sizes, decoders, 1 << 30) as events:
            return sum(size for _, size in events)

    if not (amount := run()):
        raise InputError("no recording could be decoded")
    return Work(run, amount, unit)


def _decode_video(setting: Setting) -> Work:
    return _decoding(videos(setting.rows()), MouthFeatures().reader(), lambda piece: len(piece.times), "frames")


def _decode_audio(setting: Setting) -> Work:
    rows = [row._replace(alignment="") for row in setting.rows()]
    return _decoding(rows, FramesReader(8000, 0), lambda piece: piece.count / 100, "s of audio")


def _random_frames(setting: Setting) -> tuple[Frames, torch.Tensor]:
    """The networks take as long on noise as on a face."""
    count = setting.size(16, 128)
    shapes = (count, 480, 640), (count, 2, 240, 320)
    planes = (torch.randint(16, 236, shape, dtype=torch.uint8, device=setting.device) for shape in shapes)
    return Frames(*planes), torch.arange(count, device=setting.device)


def _tracker(setting: Setting) -> FaceTracker:
    detector, mesh = face_weights()
    return FaceTracker(detector, mesh, native_dtype(setting.device, MouthFeatures.half_types)).to(setting.device)


def _face_detector(setting: Setting) -> Work:
    detector, (frames, index) = _tracker(setting).detector, _random_frames(setting)
    return Work(partial(detector, frames, index, 1), len(index), "frames")


def _face_mesh(setting: Setting) -> Work:
    mesh, (frames, index) = _tracker(setting).mesh, _random_frames(setting)
    boxes = torch.tensor([320, 240, 320, 0.05]).repeat(len(index), 1)
    return Work(partial(mesh, frames, index.cpu(), boxes), len(index), "frames")


def _frames_to_descriptors(setting: Setting) -> Work:
    """As in `visual-paper`: tracking, unless the rows have landmarks, then the warp, the difference and the DCT."""
    frontend, rows = MouthFeatures().to(setting.device), videos(setting.rows())
    piece: VideoPiece | None = None
    for row in rows:
        with suppress(ItemError, OSError):
            piece = next(frontend.reader()(row))
            break
    if piece is None:
        raise InputError("no video could be decoded")
    clips = -(-setting.size(32, 256) // len(piece.times))
    batch = MediaBatch(rows[:1] * clips, list(enumerate([piece] * clips)), setting.device).upload()
    return Work(partial(frontend, batch, [None] * clips, ["dct"]), clips * len(piece.times), "frames")


def descriptor(name: str, rois: torch.Tensor) -> nn.Module:
    """On the ROIs' device and, if it is PCA, fitted on the first 1,024 of them."""
    if name == "pca":
        return nn.Sequential(nn.Flatten(), PCA(0.95).fit(rois[:1024].flatten(1)))
    return DESCRIPTORS[name]().to(rois.device)


def _descriptor(name: str, setting: Setting) -> Work:
    rois = problems.differences(setting.size(64, 4096), setting.device)
    return Work(partial(descriptor(name, rois), rois), len(rois), "frames")


def _segment_vectors(setting: Setting) -> Work:
    """Recordings of 10 s, with ten segments a second."""
    frontend, count = SegmentFeatures().to(setting.device), setting.size(1, 20)
    signals = Ragged.from_list(list(torch.randn(count, 10 * frontend.sample_rate, device=setting.device)))
    spans = Ragged.from_list([torch.arange(101, device=setting.device).double().unfold(0, 2, 1) / 10] * count)
    contexts = torch.zeros(len(spans.values), 51, dtype=torch.bool, device=setting.device)
    return Work(partial(frontend.vectors, signals, spans, contexts), 10 * count, "s of audio")


def _vocabulary(setting: Setting) -> Work:
    frames = problems.stacked_frames(setting.size(2000, 65_536), setting.device)
    return Work(partial(kmeans, frames, problems.VOCABULARY_SIZES, problems.STARTS), len(frames), "frames")


def _svm_grid(setting: Setting) -> Work:
    grid = problems.SVMGrid.generate(1500 if setting.large else 200, setting.device)
    return Work(grid.solve, len(grid.points), "clips")


def _selection(setting: Setting) -> Work:
    speakers, phones = (120, 39) if setting.large else (30, 10)
    segments = problems.Segments.generate(speakers, phones, setting.device)
    return Work(segments.fit_and_score, speakers, "speakers")


def _training_step(setting: Setting) -> Work:
    """Of whisper-tiny's shape, or of whisper-small's for a large batch on a GPU."""
    shape = "small" if setting.large and setting.device.type == "cuda" else "tiny"
    step = TrainingStep(shape, 18 if setting.large else 2, setting.device)
    return Work(step, len(step.crops), "crops")


STAGES: dict[str, Callable[[Setting], Work]] = {
    "decode-video": _decode_video,
    "face-detector": _face_detector,
    "face-mesh": _face_mesh,
    "frames-to-descriptors": _frames_to_descriptors,
    **{name: partial(_descriptor, name) for name in ("pca", *DESCRIPTORS)},
    "vocabulary": _vocabulary,
    "svm-grid": _svm_grid,
    "decode-audio": _decode_audio,
    "segment-vectors": _segment_vectors,
    "selection": _selection,
    "training-step": _training_step,
}
