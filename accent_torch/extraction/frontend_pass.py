"""A front end's pass over media files, which skips what the store has."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any

import numpy as np

from accent_torch.data.fingerprints import opaque_fingerprint
from accent_torch.data.manifest import Row, in_reading_order
from accent_torch.errors import Failure, ItemError
from accent_torch.extraction.passes import End, Pass
from accent_torch.extraction.resources import Resources, usable_cores
from accent_torch.frontends.base import FrontEnd
from accent_torch.media.batches import MediaBatch
from accent_torch.media.decoder import Decoder
from accent_torch.media.nvdec import gpu_decoders
from accent_torch.media.prefetch import interleaved
from accent_torch.store.keys import PRECISION_SUFFIXES, entry_key
from accent_torch.store.shards import FINGERPRINT, NOTE, Arrays, Store, digest_of

_VERSIONS = [version(package) for package in ("accent-torch", "av")]


class FrontEndPass(Pass):
    """`with_phones` gives a row its automatic alignment, for the decoder."""

    def __init__(
        self,
        frontend: FrontEnd,
        columns: Collection[str],
        rows: Sequence[Row],
        store: Store,
        resources: Resources,
        with_phones: Callable[[Row], Row],
    ) -> None:
        super().__init__(rows, store, frontend.device)
        self.frontend, self.columns, self.resources, self.with_phones = frontend, columns, resources, with_phones
        self._suffix = PRECISION_SUFFIXES[str(frontend.dtype)]
        # Features of any precision serve, so that a store from a GPU serves a CPU, unless the user has chosen one.
        self._serving = [self._suffix] if frontend.precision else [*PRECISION_SUFFIXES.values()]

    def events(self) -> AbstractContextManager[Iterator[tuple[int, Any]]]:
        workers = usable_cores() if self.resources.num_workers is None else max(1, self.resources.num_workers)
        reader, timeout = self.frontend.reader(), self.resources.timeout
        decoders = [*gpu_decoders(reader, timeout, self.device), *(Decoder(reader, timeout) for _ in range(workers))]
        order = in_reading_order(self.rows, self.share)
        return interleaved(order, self._events, decoders, self.batch_bytes, lambda at: self.rows[at].path or at)

    def _key(self, row: Row) -> str:
        digests, chosen = self.store.digests, [row.track, row.channel] * ((row.track, row.channel) != (None, None))
        media = row.source.digest(digests) if row.source else digests.of(row.locate(row.path))
        return entry_key(media, [row.start, row.end, *chosen], self.frontend.inputs(row, digests))

    def _events(self, index: int, decoder: Decoder) -> Generator[Any, None, None]:
        """This runs in the decoder's thread."""
        row, key, suffix, failure = self.rows[index], "", self._suffix, self.rows[index].failure
        extras: Arrays = {}
        stored = []
        try:
            key = "" if failure else self._key(row)
            if stored := [
                known for known in self._serving if self.store.has(key + known, [*self.columns, FINGERPRINT])
            ]:
                suffix = stored[0]
            elif not failure:
                failure = self.store.failures.get(_failure_key(row, key + suffix))
                if self.resources.retry_failed or not (failure and failure.lasting):
                    failure, (fingerprint, note) = None, (yield from decoder.read(self.with_phones(row)))
                    extras = {
                        FINGERPRINT: opaque_fingerprint(key) if fingerprint is None else fingerprint,
                        NOTE: np.frombuffer(note.encode(), np.uint8),
                    }
                    if self._key(row) != key:
                        key, failure = "", Failure("changed while it was read")
        except ItemError as error:
            failure = error.failure
        yield End(key + suffix, "" if stored and not failure else _failure_key(row, key + suffix), failure, extras)

    def compute(self, batch: MediaBatch, states: Sequence[Any]) -> tuple[Sequence[Arrays], Sequence[Any]]:
        found, states = self.frontend(batch, states, self.columns)
        columns = ([part.numpy().copy() for part in rows.values.cpu().split(rows.sizes)] for rows in found.values())
        return [dict(zip(found, arrays, strict=True)) for arrays in zip(*columns, strict=True)], states

    def check(self, features: Arrays, state: Any) -> None:
        if note := self.frontend.check({name: features[name] for name in self.columns}, state):
            features[NOTE] = np.frombuffer(
                "; ".join(filter(None, [features[NOTE].tobytes().decode(), note])).encode(), np.uint8
            )


def _failure_key(row: Row, key: str) -> str:
    """Unlike features, a failure is not shared by files of equal content, which it names, nor outlasts an upgrade."""
    files = [str(row.locate(name)) for name in (row.path, row.alignment, row.landmarks)]
    files += [str(row.source)] * bool(row.source)
    return digest_of([key, files, _VERSIONS])
