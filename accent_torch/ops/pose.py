"""Head pose, as the similarity that takes rigid face points to a frontal template."""

import torch
from jaxtyping import Float
from torch import Tensor


def fit_rotation(
    points: Float[Tensor, "frame point dim"], template: Float[Tensor, "point dim"]
) -> Float[Tensor, "frame dim dim"]:
    """The rotation R for which `points @ R` best matches `template`, up to scale and shift (Kabsch)."""
    covariance = (points - points.mean(1, keepdim=True)).mT @ (template - template.mean(0))
    left, _, right = torch.linalg.svd(covariance)
    handedness = torch.linalg.det(left @ right).sign()[:, None, None]
    return torch.cat([left[..., :-1], left[..., -1:] * handedness], -1) @ right


def fit_affine(
    source: Float[Tensor, "frame point 2"], target: Float[Tensor, "frame point 2"]
) -> Float[Tensor, "frame 3 2"]:
    """The least-squares matrix A with `[x, y, 1] @ A` = target."""
    source_mean, target_mean = source.mean(1, keepdim=True), target.mean(1, keepdim=True)
    centred = source - source_mean
    linear = torch.linalg.solve_ex(centred.mT @ centred, centred.mT @ (target - target_mean)).result
    return torch.cat([linear, target_mean - source_mean @ linear], 1)
