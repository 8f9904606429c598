"""Seeded samples for estimators whose cost must not grow with the corpus. Draws are the same on every device."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from accent_torch.ragged import Ragged
from accent_torch.transfer import upload


def _uniform(count: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return upload(torch.rand(count, generator=generator, dtype=torch.float64, device="cpu"), device)


class Reservoir:
    """A uniform sample of a stream of rows, of at most `budget` bytes. A stream that fits is kept whole, in order."""

    def __init__(self, budget: int, seed: int) -> None:
        self.budget, self.generator = budget, torch.Generator().manual_seed(seed)
        self._parts: list[Tensor] = []
        self._seen = self.dim = 0

    def add(self, rows: Float[Tensor, "row dim"]) -> None:
        self.dim = rows.shape[1]
        size = max(1, self.budget // (rows.shape[1] * rows.element_size()))
        room = max(0, size - self._seen)
        if room:
            self._parts.append(rows[:room].clone())
        if len(rest := rows[room:]):
            # Algorithm R: row t replaces a random slot with probability size / t. Of several, the last one stays.
            order = torch.arange(len(rest), device=rows.device)
            slots = (_uniform(len(rest), self.generator, rows.device) * (self._seen + room + order + 1)).long()
            winners = order.new_full((size + 1,), -1).scatter_reduce_(0, slots.clamp(max=size), order, "amax")[:size]
            self.rows()[winners >= 0] = rest[winners[winners >= 0]]
        self._seen += len(rows)

    def rows(self) -> Float[Tensor, "row dim"]:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return self._parts[0]


def balanced_sample(labels: Int[Tensor, " item"], among: Bool[Tensor, " item"], count: int, seed: int) -> Tensor:
    """A mask of at most `count` of the items in `among`, taking from each class in turn."""
    items = among.nonzero()[:, 0]
    items = items[(labels[items] + _uniform(len(items), torch.Generator().manual_seed(seed), labels.device)).argsort()]
    turn = Ragged(items, labels[items].bincount()).steps()
    return torch.zeros_like(among).index_fill_(0, items[turn.argsort(stable=True)[:count]], True)
