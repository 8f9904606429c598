"""Sums of probabilities kept as logarithms. On a CPU, torch's own spend most of their time on terms that underflow."""

import torch
from torch import Tensor

NEGLIGIBLE = -40.0


def log_sum(parts: Tensor, dim: int) -> Tensor:
    best = parts.amax(dim, keepdim=True)
    return (parts - best).nan_to_num_(0).clamp_(min=NEGLIGIBLE).exp_().sum(dim).log_() + best.squeeze(dim)


def log_add(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_cpu:
        return torch.logaddexp(a, b)
    return (a - b).abs_().neg_().nan_to_num_(0).clamp_(min=NEGLIGIBLE).exp_().add_(1).log_().add_(a.maximum(b))
