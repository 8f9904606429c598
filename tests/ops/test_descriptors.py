import numpy as np
import pytest
import pywt
import scipy.fft
import torch
from skimage.feature import hog, local_binary_pattern

from accent_torch.ops.descriptors import DWT, HOG, LBP, BlockDCT


def dct_reference(roi):
    blocks = [roi[row : row + 32, column : column + 16] for row in (0, 32) for column in (0, 16, 32, 48)]
    return np.concatenate([scipy.fft.dctn(block, norm="ortho")[[0, 0, 1, 2], [0, 1, 0, 0]] for block in blocks])


def dwt_reference(roi):
    approximation, third, second, _ = pywt.wavedec2(roi.reshape(16, 4, 16, 4).mean((1, 3)), "db4", "periodization", 3)
    return np.concatenate([part.ravel() for part in (approximation, *third, *second)])


def lbp_reference(roi):
    return np.bincount(local_binary_pattern(roi, 8, 1, "nri_uniform").astype(int).ravel(), minlength=59) / roi.size


def hog_reference(roi):
    """scikit-image gives the one block inside the ROI; the blocks that reach outside follow from it."""
    cells = np.pad(hog(roi, 4, (32, 32), (2, 2), "L2").reshape(2, 2, 4), ((1, 1), (1, 1), (0, 0)))
    return np.concatenate(
        [
            cells[row, column] / np.linalg.norm(cells[top : top + 2, left : left + 2])
            for row in (1, 2)
            for column in (1, 2)
            for top in (row - 1, row)
            for left in (column - 1, column)
        ]
    )


@pytest.mark.filterwarnings("ignore:Level value", "ignore:Applying")
@pytest.mark.parametrize(
    ("descriptor", "reference", "size"),
    [(BlockDCT, dct_reference, 32), (DWT, dwt_reference, 64), (LBP, lbp_reference, 59), (HOG, hog_reference, 64)],
)
def test_descriptor_matches_its_reference(descriptor, reference, size, device):
    rois = torch.randn(4, 64, 64)
    rois[1], rois[2, 20:40] = rois[1].cumsum(0) / 8, 0
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = descriptor().to(device)(rois.to(device)).cpu()
    assert result.shape == (4, size)
    np.testing.assert_allclose(result, [reference(roi.double().numpy()) for roi in rois], atol=2e-5)


def test_gradients_on_the_edge_of_a_bin_go_where_scikit_image_puts_them(device):
    rois = torch.randint(-2, 3, (2, 64, 64)).float()
    np.testing.assert_allclose(
        HOG().to(device)(rois.to(device)).cpu(), [hog_reference(r.double().numpy()) for r in rois], atol=2e-5
    )
