"""Fingerprints of decoded sound and pictures, by which recordings are the same whatever their files and names.

One holds a token's width, a hash of the whole, and then the tokens in order. A token of sound is a hash of the
intervals between seven successive peaks, so it survives a cut or a change of level. A token of pictures is the hash of
one frame. Neither can be turned back into the media.
"""

import hashlib
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Fingerprint = NDArray[np.int64]
BLOCKS_PER_SECOND = 125
_REACH = 5  # a peak is the largest sample within this many blocks
_PEAKS = 7
_LEAST_PEAK = 1e-4
_LEAST_SHARE = 0.2  # of the shorter recording, so that a jingle or a moment of overlapping speech does not count


def _hash(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


class Peaks:
    """The largest sample in each 8 ms of a stream of samples, and its place."""

    def __init__(self, rate: int) -> None:
        self._size, self._rest = rate // BLOCKS_PER_SECOND, np.zeros(0, np.float32)
        self._heights, self._places = [self._rest], [np.zeros(0, np.uint8)]

    def add(self, samples: NDArray[np.float32]) -> None:
        samples = np.concatenate([self._rest, np.abs(samples)])
        whole = len(samples) // self._size * self._size
        blocks, self._rest = samples[:whole].reshape(-1, self._size), samples[whole:]
        places = blocks.argmax(1)
        self._heights.append(blocks[np.arange(len(blocks)), places])
        self._places.append(places.astype(np.uint8))

    def heights(self) -> NDArray[np.float32]:
        return np.concatenate(self._heights)

    def fingerprint(self) -> Fingerprint:
        heights, places = self.heights(), np.concatenate(self._places)
        around = np.concatenate([np.zeros(_REACH, np.float32), heights, np.zeros(_REACH, np.float32)])
        largest = reduce(np.maximum, (around[shift : shift + len(heights)] for shift in range(2 * _REACH + 1)))
        blocks = np.flatnonzero((heights == largest) & (heights > _LEAST_PEAK))
        milliseconds = np.rint(np.diff(blocks * self._size + places[blocks]) * 8 / self._size).astype(np.int64)
        tokens = np.zeros(max(len(milliseconds) - _PEAKS + 2, 0), np.int64)
        for shift in range(_PEAKS - 1):
            tokens = tokens * 0x5851F42D4C957F2D + milliseconds[shift : shift + len(tokens)]
        return np.concatenate([[_PEAKS, _hash(heights.tobytes() + places.tobytes())], tokens])


def picture_token(luma: NDArray[np.int16]) -> int:
    return _hash(np.ascontiguousarray(luma))


def picture_fingerprint(tokens: Sequence[int]) -> Fingerprint:
    return np.array([1, _hash(np.array(tokens, np.int64)), *tokens], np.int64)


def opaque_fingerprint(key: str) -> Fingerprint:
    """For a reader that gives none: only the same span of the same file is then the same."""
    return np.array([1, _hash(key.encode())], np.int64)


def same_content(fingerprints: Sequence[Fingerprint]) -> list[tuple[int, int]]:
    """Pairs of a recording and an earlier one that is the same, or that shares a fifth of the shorter of the two.

    The part that they share must also be two tokens of sound long (about 2 s), or four frames. A token counts towards
    the first recording that has it, so there are never more pairs than tokens.
    """
    if not fingerprints:
        return []
    sizes, widths = np.array([(len(own) - 1, own[0]) for own in fingerprints]).T
    tokens, owners = np.concatenate([own[1:] for own in fingerprints]), np.repeat(np.arange(len(sizes)), sizes)
    _, firsts, kinds = np.unique(tokens, return_index=True, return_inverse=True)
    shared = np.flatnonzero(owners[firsts[kinds]] != owners)
    # A steady tone repeats one token, which counts once.
    shared = np.sort(shared[np.unique(kinds[shared] * len(sizes) + owners[shared], return_index=True)[1]])
    pairs = owners[shared] * len(sizes) + owners[firsts[kinds[shared]]]
    order = np.argsort(pairs, kind="stable")
    shared, (pairs, starts) = shared[order], np.unique(pairs[order], return_index=True)
    later, earlier = np.divmod(pairs, len(sizes))
    if not len(pairs):
        return []
    covering = np.diff(shared, prepend=0).clip(max=widths[owners[shared]])
    covering[starts] = widths[later]
    least = np.maximum(_LEAST_SHARE * np.minimum(sizes[later], sizes[earlier]), np.maximum(2 * widths[later], 4))
    same = (np.add.reduceat(covering, starts) >= least) | (shared[starts] == (sizes.cumsum() - sizes)[later])
    return list(zip(later[same].tolist(), earlier[same].tolist(), strict=True))


def known_content(known: Sequence[Fingerprint], fingerprints: Sequence[Fingerprint]) -> set[int]:
    """Which of the fingerprints are the same as one of the known."""
    return {
        later - len(known) for later, earlier in same_content([*known, *fingerprints]) if earlier < len(known) <= later
    }


def packed(fingerprints: Sequence[Fingerprint]) -> NDArray[np.uint8]:
    """Their number, their lengths, and then themselves."""
    return np.concatenate([np.array([len(fingerprints), *map(len, fingerprints)], np.int64), *fingerprints]).view(
        np.uint8
    )


def unpacked(content: NDArray[Any]) -> list[Fingerprint]:
    numbers = content.view(np.int64)
    lengths, tokens = np.split(numbers[1:], [numbers[0] if len(numbers) else 0])
    return np.split(tokens, lengths.cumsum())[:-1]
