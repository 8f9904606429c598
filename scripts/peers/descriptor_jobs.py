"""The peers' descriptors of (frame, 64, 64) arrays. Worker processes import this, so it leaves torch alone."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pywt
import scipy.fft
from skimage import feature

warnings.filterwarnings("ignore", "Level value|Applying `local_binary_pattern`")


def from_file(job: Callable[[np.ndarray], np.ndarray], file: Path, part: slice) -> np.ndarray:
    return job(np.array(np.load(file, mmap_mode="r")[part]))


def dct(rois: np.ndarray) -> np.ndarray:
    """The second transform needs only the three rows of the first that are kept."""
    down = scipy.fft.dct(rois.reshape(-1, 2, 32, 4, 16), axis=2, norm="ortho")[:, :, :3]
    return scipy.fft.dct(down, norm="ortho").swapaxes(2, 3)[..., [0, 0, 1, 2], [0, 1, 0, 0]].reshape(-1, 32)


def dwt(rois: np.ndarray) -> np.ndarray:
    rows = rois.reshape(-1, 16, 4, 64).sum(2)
    small = sum(rows[..., first::4] for first in range(4)) / 16
    approximation, third, second, _ = pywt.wavedec2(small, "db4", "periodization", 3)
    return np.hstack([part.reshape(len(rois), -1) for part in (approximation, *third, *second)])


def lbp(rois: np.ndarray) -> np.ndarray:
    patterns = (feature.local_binary_pattern(roi, 8, 1, "nri_uniform").astype(np.uint8) for roi in rois)
    return np.array([np.bincount(codes.ravel(), minlength=59) for codes in patterns]) / 4096


def hog(rois: np.ndarray) -> np.ndarray:
    """scikit-image gives the one block inside the ROI; those that reach outside follow from it."""
    cells = np.array([feature.hog(roi, 4, (32, 32), (2, 2), "L2") for roi in rois]).reshape(-1, 2, 2, 4)
    windows = np.lib.stride_tricks.sliding_window_view
    energy = windows(np.pad(np.square(cells).sum(3), ((0, 0), (1, 1), (1, 1))), (2, 2), (1, 2)).sum((3, 4))
    return (cells[:, :, :, None, None] / np.sqrt(windows(energy, (2, 2), (1, 2)))[..., None]).reshape(-1, 64)
