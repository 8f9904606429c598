"""The visual paper's fixed appearance descriptors, as convolutions over the image: (frame, 64, 64) -> (frame, dim)."""

import warnings

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torchaudio.functional import create_dct

from accent_torch.ops.chunks import joined
from accent_torch.ops.precision import full_precision

ROI_SIZE = 64


class BlockDCT(nn.Module):
    """The first four zig-zag coefficients of each of eight blocks, 32 rows by 16 columns, block after block."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        rows, columns = create_dct(3, 32, "ortho").T[[0, 0, 1, 2]], create_dct(2, 16, "ortho").T[[0, 1, 0, 0]]
        self.register_buffer("kernels", rows[:, None, :, None] * columns[:, None, None, :], persistent=False)

    @full_precision()
    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 32"]:
        return F.conv2d(rois[:, None], self.kernels, stride=(32, 16)).permute(0, 2, 3, 1).flatten(1)


class DWT(nn.Module):
    """Periodic `db4` coefficients of the ROI averaged down to 16x16: level 3's approximation and details, then 2's."""

    averages: Tensor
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
        averages = torch.eye(16).repeat_interleave(4, 1).repeat(1, 4) / 16  # from four rows of the ROI to one of 16
        self.register_buffer("averages", averages[..., None, None], persistent=False)

    @full_precision()
    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 64"]:
        # With the pixels of four rows as its channels, the convolution is one matrix product and copies nothing.
        strips = rois.reshape(len(rois), 16, 1, 4 * ROI_SIZE).permute(0, 3, 1, 2)
        return F.conv2d(F.conv2d(strips, self.averages).permute(0, 3, 2, 1), self.kernels).flatten(1)


def _filtered(rois: Float[Tensor, "frame 64 64"], kernels: Float[Tensor, "kernel 1 3 3"]) -> Tensor:
    """(frame, kernel, 64, 64). Frames are the channels of one grouped convolution, which is faster than a batch."""
    found = F.conv2d(rois[None], kernels.repeat(len(rois), 1, 1, 1), padding=1, groups=len(rois))
    return found.view(len(rois), len(kernels), ROI_SIZE, ROI_SIZE)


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
    bins: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(8) * torch.pi / 4
        circle = torch.stack([-angles.sin(), angles.cos()]).round(decimals=5)  # as scikit-image rounds it
        rows, columns = (1 - (circle[..., None] - torch.arange(-1, 2)).abs()).clamp(min=0)
        kernels = rows[:, None, :, None] * columns[:, None, None, :]
        kernels[..., 1, 1] -= 1  # each gives a neighbour minus the centre
        self.register_buffer("kernels", kernels, persistent=False)
        self.register_buffer("bins", F.one_hot(_uniform_pattern_bins()).float(), persistent=False)

    @full_precision()
    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 59"]:
        return joined(self._counts, rois.detach(), size=16, row_bytes=200 << 10) @ self.bins / ROI_SIZE**2

    def _counts(self, rois: Tensor) -> Float[Tensor, "frame 256"]:
        # A neighbour equal to the centre sets its bit, also when interpolation rounds it a little lower.
        bits = _filtered(rois, self.kernels).ge_(-1e-7).flatten(2)
        codes = bits.mul_(2 ** torch.arange(8, device=rois.device)[:, None]).sum(1).int().long()
        return rois.new_zeros(len(rois), 256).scatter_add_(1, codes, rois.new_ones(()).expand_as(codes))


class HOG(nn.Module):
    """Four 32x32 cells, each normalised by the four 2x2 blocks that hold it, with four unsigned orientations."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        down = torch.tensor([[0.0, -1, 0], [0, 0, 0], [0, 1, 0]])
        self.register_buffer("kernels", torch.stack([down, down.T])[:, None], persistent=False)

    @full_precision()
    def forward(self, rois: Float[Tensor, "frame 64 64"]) -> Float[Tensor, "frame 64"]:
        cells = joined(self._cells, rois, size=32, row_bytes=200 << 10)
        # Cells outside the ROI have no energy, which the zero padding gives.
        energy = F.conv2d(cells.square(), cells.new_ones(1, 4, 2, 2), padding=1)
        norms = (energy[:, 0].unfold(1, 2, 1).unfold(2, 2, 1).reshape(-1, 4, 4) + 1e-10).sqrt()  # (frame, cell, block)
        return (cells.flatten(2).mT[:, :, None, :] / norms[..., None]).flatten(1)

    def _cells(self, rois: Tensor) -> Float[Tensor, "frame orientation 2 2"]:
        gradients = _filtered(rois, self.kernels)
        gradients[:, 0, :: ROI_SIZE - 1] = gradients[:, 1, :, :: ROI_SIZE - 1] = 0  # no central difference there
        down, across = gradients.unbind(1)
        length = (down * down).addcmul_(across, across).clamp_(min=1e-36).sqrt_()
        # The slope says on which side of 45, 90 and 135 degrees a gradient lies, with no arctangent.
        run = (across.detach() / down.detach()).nan_to_num_(1e9, 1e9, 1e9)
        beyond = [length, *(run.clone().le_(cotangent) * length for cotangent in (1, 0, -1))]
        sums = torch.stack([part.view(-1, 2, 32, ROI_SIZE).sum(2) for part in beyond], 1).unflatten(3, (2, 32)).sum(4)
        return -sums.diff(dim=1, append=torch.zeros_like(sums[:, :1]))


DESCRIPTORS: dict[str, type[nn.Module]] = {"dct": BlockDCT, "dwt": DWT, "lbp": LBP, "hog": HOG}
