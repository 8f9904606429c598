"""Time the front ends on input that is already decoded and on the device: the GPU if there is one.

    python scripts/stage_rates.py FACE_VIDEO

The video's first second is fitted into 640x480 and repeated. The audio is noise, with ten segments a second.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from accent_torch.data.manifest import Row
from accent_torch.data.video import VideoReader
from accent_torch.frontends import SegmentFeatures
from accent_torch.frontends.face_weights import face_weights
from accent_torch.frontends.faces import Frames
from accent_torch.frontends.mouth_roi import MouthROI
from accent_torch.frontends.tracker import FaceTracker
from accent_torch.ops.descriptors import DESCRIPTORS
from accent_torch.ops.precision import full_precision
from accent_torch.ragged import Ragged

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


def report(name: str, amount: float, unit: str, work: Callable[[], object]) -> None:
    rates = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        if GPU:
            torch.cuda.synchronize()
        rates.append(amount / (time.perf_counter() - start))
    low, median, high = statistics.quantiles(rates[1:], method="inclusive")  # the first run warms up
    print(f"{name}: {median:,.0f} {unit} (quartiles {low:,.0f} and {high:,.0f})")


@torch.no_grad()
@full_precision()
def main(video: str) -> None:
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    piece, clips = next(VideoReader(25, False)(Row("", video, end=1))), 128 if GPU else 3

    def fitted(planes: torch.Tensor, height: int, width: int) -> torch.Tensor:
        planes = F.interpolate(planes.float(), scale_factor=min(height / planes.shape[2], width / planes.shape[3]))
        planes = F.pad(planes, (0, width - planes.shape[3], 0, height - planes.shape[2]), mode="replicate")
        return planes.byte().to(DEVICE).repeat(clips, 1, 1, 1)

    luma = fitted(torch.from_numpy(piece.luma)[:, None], 480, 640)[:, 0]
    frames = Frames(luma, fitted(torch.from_numpy(piece.chroma), 240, 320))
    lengths = torch.full((clips,), len(piece.luma), device=DEVICE)
    tracker, mouth = FaceTracker(*face_weights()).to(DEVICE), MouthROI().to(DEVICE)
    descriptors = {name: make().to(DEVICE) for name, make in DESCRIPTORS.items()}

    def differences() -> torch.Tensor:
        return mouth(luma, tracker(frames, lengths)[0])[0].diff(dim=0)

    report("frames to DCT", len(luma), "frames/s", lambda: descriptors["dct"](differences()))
    rois = differences().repeat(8, 1, 1)
    for name, descriptor in descriptors.items():
        report(f"{name} alone", len(rois), "frames/s", lambda descriptor=descriptor: descriptor(rois))

    count, frontend = 400 if GPU else 4, SegmentFeatures().to(DEVICE)
    signals = Ragged.from_list(list(torch.randn(count, 30 * frontend.sample_rate, device=DEVICE)))
    spans = Ragged.from_list([torch.arange(301, device=DEVICE).double().unfold(0, 2, 1) / 10] * count)
    contexts = torch.zeros(len(spans.values), 51, dtype=torch.bool, device=DEVICE)
    report("audio to segment vectors", 30 * count, "x real time", lambda: frontend.vectors(signals, spans, contexts))


if __name__ == "__main__":
    main(sys.argv[1])
