"""From a track's channels to the one signal that a row means."""

import numpy as np
from numpy.typing import NDArray

from accent_torch.data.manifest import MIX
from accent_torch.errors import ItemError

_APART = 30.0  # how much more power one channel has while only it is spoken on
_LEAST_SHARE = 0.1  # of the loud moments, for each of two speakers


class Mixer:
    """Takes the chosen channel, or else the mean, with any channel of inverted polarity turned back."""

    def __init__(self, channel: int | None, rate: int) -> None:
        self.channel, self._step = channel, rate // 20
        self._products = np.zeros((0, 0))
        self._powers: list[NDArray[np.float32]] = []

    def __call__(self, channels: NDArray[np.float32]) -> NDArray[np.float32]:
        """(channel, sample) -> (sample,)"""
        count = len(channels)
        if self.channel not in (None, MIX):
            if self.channel >= count:
                raise ItemError("no such channel", f"it has {count}, and they are numbered from 0")
            return channels[self.channel]
        if count == 1:
            return channels[0]
        if len(self._products) != count:
            self._products, self._powers = np.zeros((count, count)), []
        with np.errstate(all="ignore"):  # the caller refuses samples that overflow
            self._products += channels @ channels.T
            if self.channel is None:
                whole = channels.shape[1] // self._step
                moments = channels[:, : whole * self._step].reshape(count, whole, self._step)
                self._powers.append(np.einsum("cms,cms->cm", moments, moments))
            powers = self._products.diagonal()
            inverted = self._products[powers.argmax()] < -0.5 * np.sqrt(powers * powers.max())
            return (np.where(inverted, -1, 1) / count).astype(np.float32) @ channels

    def check(self) -> None:
        """Raise ItemError if two channels each have sound of their own, as the two sides of a call do."""
        if not self._powers or (powers := np.hstack(self._powers)).shape[1] < 20:
            return
        second, first = np.sort(powers, 0)[-2:]
        loud = first > np.percentile(first, 95) / 100
        alone = np.bincount(powers.argmax(0)[loud & (first > _APART * second)], minlength=len(powers))
        if (alone > max(_LEAST_SHARE * loud.sum(), 3)).sum() > 1:
            raise ItemError(
                "unclear channel",
                f"its channels hold different sounds; give 0 to {len(powers) - 1}, or mix, "
                'in a "channel" column or as --data.channel',
            )
