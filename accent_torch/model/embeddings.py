"""One vector for each recording."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.errors import Failure
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads.base import Head
from accent_torch.ragged import Batch
from accent_torch.store.features import Batches


@torch.no_grad()
def _embedded(head: Head, batch: Batch) -> Float[Tensor, "item dim"]:
    return head.embedding(batch).float().cpu()


def _of_stream(head: Head, corpus: Extracted) -> Iterator[Float[Tensor, " dim"] | Failure]:
    batches = Batches(corpus.store, list(corpus.keys().values()), head.columns, head.device)
    vectors = (vector for batch in batches for vector in _embedded(head, batch))
    return (result if isinstance(result, Failure) else next(vectors) for result in corpus.results)


def embeddings(heads: Sequence[Head], parts: Sequence[Extracted]) -> Iterator[Float[Tensor, " dim"] | Failure]:
    """The vectors of a fused model's streams are joined, so a row fails if it does in either."""
    for own in zip(*map(_of_stream, heads, parts), strict=True):
        failures = [part for part in own if isinstance(part, Failure)]
        yield failures[0] if failures else torch.cat([part for part in own if isinstance(part, Tensor)])
