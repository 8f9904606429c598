"""Accent classification from speech and from lips.

Nothing here imports torch until it is used, so that `--help` and the decoder processes start quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from accent_torch.model.base import Model
    from accent_torch.store.features import FeatureStore

__all__ = ["load", "open_store"]


def load(checkpoint: str | Path, device: "str | torch.device | None" = None) -> "Model":
    """Open a checkpoint, on the GPU if there is one unless `device` says otherwise."""
    from accent_torch.extraction.resources import choose_device
    from accent_torch.model.checkpoint import read_checkpoint

    return read_checkpoint(Path(checkpoint)).to(device or choose_device())


def open_store(path: str | Path, name: str = "") -> "FeatureStore":
    """Open a feature store as a torch `Dataset`. `name` chooses among several sets of features."""
    from accent_torch.store.features import FeatureStore

    return FeatureStore(path, name)
