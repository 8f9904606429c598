"""What an encoder learns, as changes to its pretrained weights. Weight decay therefore pulls it back to those."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from accent_torch.model.recipe import EncoderTraining


class Adapters(nn.Module):
    """A change is the product of two thin matrices (LoRA; Hu and others, 2021), or else a whole tensor."""

    def __init__(self, weights: Mapping[str, Tensor], depth: int, settings: EncoderTraining, seed: int) -> None:
        super().__init__()
        lowest = depth - settings.top_layers if settings.learn == "top" else 0
        generator, self.changes = torch.Generator().manual_seed(seed), nn.ModuleList()
        self.names: list[str] = []
        for name, weight in sorted(weights.items()):
            layer = re.match(r"encoder\.layers\.(\d+)\.", name)
            if not (int(layer[1]) >= lowest if layer else settings.learn == "all" and name.startswith("encoder.conv")):
                continue
            if settings.learn != "adapters":
                factors = [torch.zeros(weight.shape)]
            elif weight.ndim == 2:
                down = torch.randn(settings.rank, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5
                factors = [torch.zeros(len(weight), settings.rank), down]
            else:
                continue
            self.names.append(name)
            self.changes.append(nn.ParameterList(factors))

    def forward(self, share: float = 1.0) -> dict[str, Tensor]:
        """That share of the change to each weight."""
        changes: list[list[Tensor]] = [list(factors.parameters()) for factors in self.changes]
        whole = (own[0] @ own[1] if own[1:] else own[0] for own in changes)
        return {name: own if share == 1 else share * own for name, own in zip(self.names, whole, strict=True)}
