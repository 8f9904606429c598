"""Video files to stored block-DCT descriptors with PyAV, MediaPipe, OpenCV and SciPy, in a process for each core.

MediaPipe 0.10.21 needs NumPy 1, so this runs in a Python of its own: `python mediapipe_job.py JOB.json`. The job gives
the files, the output folder, the frame rate, the number of processes and the mesh, which is the package's own.
"""

import json
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import cv2
import mediapipe
import numpy as np
import scipy.fft

HEIGHT, WIDTH = 94, 114
PIXELS = np.dstack([*np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), np.ones((HEIGHT, WIDTH))]).astype(np.float32)


def mouth_roi(grey: np.ndarray, points: np.ndarray, mesh: dict[str, np.ndarray]) -> np.ndarray:
    rigid, template, lips = points[mesh["rigid"]], mesh["template"], mesh["lips"]
    left, _, right = np.linalg.svd((rigid - rigid.mean(0)).T @ (template - template.mean(0)))
    frontal = points @ left @ right
    width = np.linalg.norm(frontal[lips] - frontal[lips + 1])
    frontal = (frontal[: mesh["vertices"], :2] - frontal[:lips, :2].mean(0)) * 200 / width
    target = np.vstack([frontal, mesh["corners"]]) + np.array([WIDTH - 1, HEIGHT - 1]) / 2
    target, tracked = np.hstack([target, np.ones((len(target), 1))]), points[: len(frontal), :2]
    source = np.vstack([tracked, target[len(frontal) :] @ np.linalg.lstsq(target[: len(frontal)], tracked, None)[0]])
    # One label image and one remap are several times as fast as a warpAffine for each triangle.
    triangles = target[mesh["triangles"]]
    owner = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number, corners in enumerate((triangles[..., :2] * 16).round().astype(np.int32)):
        cv2.fillConvexPoly(owner, corners, number, shift=4)
    x, y = (
        np.linalg.solve(triangles + 1e-9 * np.eye(3), source[mesh["triangles"]]).astype(np.float32).transpose(2, 0, 1)
    )
    maps = [np.einsum("ijk,ijk->ij", axis.take(owner, 0), PIXELS) for axis in (x, y)]
    box = cv2.remap(grey, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype(np.float32) / 219
    return cv2.GaussianBlur(cv2.resize(box, (64, 64), interpolation=cv2.INTER_AREA), (3, 3), 0)


def chosen_frames(path: str, rate: float) -> Iterator[av.VideoFrame]:
    """The first frame of each tick. The others are decoded only if a frame refers to them, which OpenCV cannot do."""
    with av.open(path) as container:
        stream, last_tick = container.streams.video[0], -1
        stream.codec_context.thread_count, step = 1, float(1 / stream.average_rate)

        def tick(pts: int, earlier: float = 0) -> int:
            return int(((pts - stream.start_time) * float(stream.time_base) - earlier) * rate + 1.3)

        for packet in container.demux(stream):
            spare = packet.pts is not None and tick(packet.pts) == tick(packet.pts, step)
            stream.codec_context.skip_frame = "NONREF" if spare else "DEFAULT"
            for frame in packet.decode():
                if tick(frame.pts) > last_tick:
                    last_tick = tick(frame.pts)
                    yield frame


def describe(number: int, job: dict[str, Any]) -> None:
    cv2.setNumThreads(1)
    mesh = {name: np.array(values) for name, values in job["mesh"].items()}
    rois, times, converter = [], [], av.video.reformatter.VideoReformatter()
    with mediapipe.solutions.face_mesh.FaceMesh() as tracker:
        for frame in chosen_frames(job["files"][number], job["frame_rate"]):
            picture = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            if faces := tracker.process(np.ascontiguousarray(picture)).multi_face_landmarks:
                found, (height, width), luma = faces[0].landmark, picture.shape[:2], frame.planes[0]
                points = np.array([(p.x, p.y, p.z) for p in map(found.__getitem__, job["mesh"]["points"])])
                grey = np.frombuffer(luma, np.uint8).reshape(height, -1)[:, :width]
                rois.append(mouth_roi(grey, points * (width, height, width) - (0.5, 0.5, 0), mesh))
                times.append(frame.time)
    blocks = np.diff(np.reshape(rois, (-1, 64, 64)), axis=0).reshape(-1, 2, 32, 4, 16).swapaxes(2, 3)
    dct = scipy.fft.dctn(blocks, axes=(3, 4), norm="ortho")[..., [0, 0, 1, 2], [0, 1, 0, 0]].reshape(-1, 32)
    np.savez(Path(job["out"]) / f"{number}.npz", dct=dct, time=times[1:])


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    with multiprocessing.Pool(job["processes"]) as pool:
        pool.starmap(describe, [(number, job) for number in range(len(job["files"]))], 1)
