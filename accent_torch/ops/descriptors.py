"""The visual paper's fixed appearance descriptors, as convolutions: (frame, 64, 64) -> (frame, dim)."""

import warnings

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torchaudio.functional import create_dct

ROI_SIZE = 64


class BlockDCT(nn.Module):
    """The first four zig-zag coefficients of each of eight blocks, 32 rows by 16 columns, block after block."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        rows, columns = create_dct(3, 32, "ortho").T[[0, 0, 1, 2]], create_dct(2, 16, "ortho").T[[0, 1, 0, 0]]
        self.register_buffer("kernels", rows[:, None, :, None] * columns[:, None, None, :], persistent=False)

    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 32"]:
        return F.conv2d(rois[:, None], self.kernels, stride=(32, 16)).permute(0, 2, 3, 1).flatten(1)


class DWT(nn.Module):
    """Periodic `db4` coefficients of the ROI averaged down to 16x16: level 3's approximation and details, then 2's."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            from pytorch_wavelets import DWTForward

        # The transform is linear, so its response to each pixel is a kernel. pytorch-wavelets is wrong once the
        # filter outgrows the signal, which tiling the periodic input prevents.
        basis = torch.eye(256).view(256, 1, 16, 16).repeat(1, 1, 2, 2)
        approximation, (_, second, third) = DWTForward(J=3, wave="db4", mode="periodization")(basis)
        parts = approximation[..., :2, :2], third[..., :2, :2], second[..., :4, :4]
        kernels = torch.cat([part.flatten(1) for part in parts], 1).T.reshape(64, 1, 16, 16)
        self.register_buffer("kernels", kernels, persistent=False)

    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 64"]:
        return F.conv2d(F.avg_pool2d(rois[:, None], 4), self.kernels).flatten(1)


def _uniform_pattern_bins() -> Tensor:
    """The bin of each 8-bit pattern, numbered as scikit-image's `nri_uniform`."""
    bins = torch.full((256,), 58)
    bins[0], bins[255] = 0, 57
    ones, turn = torch.arange(1, 8)[:, None], torch.arange(8)
    run = (1 << ones) - 1
    bins[(run >> turn | run << (8 - turn)) & 255] = 1 + (ones - 1) * 8 + turn
    return bins


class LBP(nn.Module):
    """The share of each of the 59 uniform local binary patterns, on an interpolated circle of radius 1."""

    kernels: Tensor
    bits: Tensor
    bins: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(8) * torch.pi / 4
        circle = torch.stack([-angles.sin(), angles.cos()]).round(decimals=5)
        rows, columns = (1 - (circle[..., None] - torch.arange(-1, 2)).abs()).clamp(min=0)
        kernels = rows[:, None, :, None] * columns[:, None, None, :]
        kernels[..., 1, 1] -= 1
        self.register_buffer("kernels", kernels, persistent=False)
        self.register_buffer("bits", 2.0 ** torch.arange(8).view(1, 8, 1, 1), persistent=False)
        self.register_buffer("bins", F.one_hot(_uniform_pattern_bins()).float(), persistent=False)

    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 59"]:
        # A neighbour equal to the centre sets its bit, also when interpolation rounds it a little lower.
        brighter = F.conv2d(rois[:, None], self.kernels, padding=1).ge_(-1e-7)
        patterns = F.conv2d(brighter, self.bits).flatten(1).round().long()
        counts = rois.new_zeros(len(rois), 256).scatter_add_(1, patterns, rois.new_ones(()).expand_as(patterns))
        return counts @ self.bins / ROI_SIZE**2


class HOG(nn.Module):
    """Four 32x32 cells, each normalised by the four 2x2 blocks that hold it, with four unsigned orientations."""

    kernels: Tensor
    cells: Tensor

    def __init__(self) -> None:
        super().__init__()
        down = torch.tensor([[0.0, -1, 0], [0, 0, 0], [0, 1, 0]])
        half = torch.arange(ROI_SIZE) // 32
        self.register_buffer("kernels", torch.stack([down, down.T])[:, None], persistent=False)
        self.register_buffer("cells", 2 * half[:, None] + half, persistent=False)

    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 64"]:
        down, across = F.conv2d(rois[:, None], self.kernels, padding=1).unbind(1)
        down[:, :: ROI_SIZE - 1] = 0  # the border has no central difference
        across[:, :, :: ROI_SIZE - 1] = 0
        orientation = (torch.atan2(down, across) * (4 / torch.pi)).floor().long() & 3
        bins = (orientation * 4 + self.cells).flatten(1)
        cells = rois.new_zeros(len(rois), 16).scatter_add_(1, bins, torch.hypot(down, across).flatten(1))
        cells = cells.view(-1, 4, 2, 2)
        # Cells outside the ROI have no energy, which the zero padding gives.
        energy = F.conv2d(cells.square(), cells.new_ones(1, 4, 2, 2), padding=1)
        norms = (F.unfold(energy, 2) + 1e-10).sqrt()  # (frame, block, cell)
        return (cells.flatten(2).mT[:, :, None, :] / norms.mT[..., None]).flatten(1)


DESCRIPTORS: dict[str, type[nn.Module]] = {"dct": BlockDCT, "dwt": DWT, "lbp": LBP, "hog": HOG}
