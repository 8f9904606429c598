"""Media that is not a file of its own: it is in memory, or inside a shard."""

import gzip
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accent_torch.errors import Failure, ItemError
from accent_torch.store.digests import Digests, content_digest, stamp_of

MAX_BYTES = 1 << 31  # of one recording in a shard, which is read whole
MAX_CHANNELS = 64
_thread = threading.local()


class Source(ABC):
    """What stands in for a row's file. Its text names it in messages."""

    __slots__ = ()
    in_memory: ClassVar[bool] = True

    @abstractmethod
    def read(self) -> bytes:
        """The content that the file would have. Raises ItemError."""

    def digest(self, digests: Digests) -> str:
        """The same as that file's."""
        return content_digest(self.read())

    def __str__(self) -> str:
        return "the recording in memory"


Media = Path | Source


@dataclass(frozen=True, slots=True)
class Encoded(Source):
    content: bytes = field(repr=False)
    name: str = "the recording in memory"

    def read(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Unavailable(Source):
    """A corpus lists it, but it cannot be read, or must not be."""

    failure: Failure

    def read(self) -> bytes:
        raise ItemError(self.failure.reason, self.failure.detail)


@dataclass(frozen=True, slots=True, eq=False)
class Waveform(Source):
    """It is read as a WAV file, so it is resampled, mixed and checked by the very code that files are."""

    samples: NDArray[Any] = field(repr=False)  # (sample, channel)
    rate: int

    @classmethod
    def of(cls, samples: Any, rate: Any) -> "Waveform":
        """From mono samples, or from channels along the shorter axis. Raises ValueError."""
        if (samples := as_array(samples)).dtype.kind not in "fiu" or samples.ndim not in (1, 2):
            raise ValueError(
                f"an array of {samples.dtype} with the shape {samples.shape} is not a waveform. "
                "Give several recordings as a list."
            )
        if rate is None:
            raise ValueError('a waveform needs its rate. Give sample_rate, or a "sampling_rate" beside the "array".')
        if not (isinstance(rate, int | float | np.number) and 1000 <= rate <= 1_000_000 and rate == int(rate)):
            raise ValueError(f"the sample rate is {rate!r}. Give a whole number of samples a second, such as 16000.")
        if samples.ndim == 1 or not samples.size:
            samples = samples.reshape(-1, 1)
        elif samples.shape[0] < samples.shape[1]:
            samples = samples.T
        if samples.shape[1] > MAX_CHANNELS:
            raise ValueError(f"{samples.shape[1]} channels are more than the limit of {MAX_CHANNELS}.")
        return cls(samples, int(rate))

    def read(self) -> bytes:
        if not self.samples.size:
            raise ItemError("no audio")
        samples = _as_floats(self.samples)
        channels = samples.shape[1]
        layout = (3, channels, self.rate, 4 * self.rate * channels, 4 * channels, 32)  # 3 is floating point
        unknown = 0xFFFF_FFFF  # as when it is written to a pipe, so its length is not limited
        header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", unknown, b"WAVEfmt ", 16, *layout, b"data", unknown)
        return b"".join([header, samples.data])


def is_tensor(value: Any) -> bool:
    return hasattr(value, "requires_grad")


def as_array(samples: Any) -> NDArray[Any]:
    if not is_tensor(samples):
        return np.asarray(samples)
    tensor = samples.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16


def _as_floats(samples: NDArray[Any]) -> NDArray[Any]:
    """Integers span their type's range. No audio has 64 bits, so those hold 16 or 32, whichever is enough."""
    kind, bits = samples.dtype.kind, 8 * samples.itemsize
    if kind != "f":
        if bits == 64:
            bits = 16 if max(int(samples.max()), ~int(samples.min())) < 1 << (15 + (kind == "u")) else 32
        samples = samples / 2.0 ** (bits - 1) - (kind == "u")
    with np.errstate(over="ignore"):  # the reader refuses samples that are infinite
        return np.ascontiguousarray(samples, "<f4")


class Shard(NamedTuple):
    """A file of many recordings, as it was when they were listed."""

    path: Path
    stamp: str

    @classmethod
    def at(cls, path: Path) -> "Shard":
        return cls(path.absolute(), stamp_of(path.stat()))

    def check(self) -> None:
        """Its size and modification time must be the same. The change time also moves with a new link or owner."""
        if stamp_of(self.path.stat()).split()[:2] != self.stamp.split()[:2]:
            raise ItemError("read error", f"{self.path} has changed since the job began")


@dataclass(frozen=True, slots=True)
class InShard(Source):
    """Shards are read fastest in the order of `position`."""

    in_memory: ClassVar[bool] = False
    shard: Shard
    position: int

    @abstractmethod
    def fetch(self) -> bytes: ...

    def read(self) -> bytes:
        """Each thread keeps the last one, which is hashed and then decoded."""
        if getattr(_thread, "last", [None])[0] != self:
            try:
                self.shard.check()
                _thread.last = self, self.fetch()
            except (OSError, EOFError, zlib.error) as error:
                raise ItemError("read error", f"{self}: {error}") from None
        return _thread.last[1]

    def digest(self, digests: Digests) -> str:
        return digests.of_part(str(self), self.shard.stamp, self.read)


@dataclass(frozen=True, slots=True)
class TarMember(InShard):
    """`position` is the offset of its first byte in the archive, once that is inflated."""

    size: int
    name: str
    gzipped: bool

    def fetch(self) -> bytes:
        if self.size > MAX_BYTES:
            raise ItemError("too large", f"the limit for a recording in a shard is {MAX_BYTES >> 30} GiB")
        if not self.gzipped:
            with self.shard.path.open("rb") as file:
                file.seek(self.position)
                return file.read(self.size)
        if getattr(_thread, "inflating", None) is None or _thread.inflating.shard != self.shard:
            _thread.inflating = _Inflating(self.shard)
        _thread.inflating.file.seek(self.position)
        return _thread.inflating.file.read(self.size)

    def __str__(self) -> str:
        return f"{self.name} at byte {self.position} of {self.shard.path}"


class _Inflating:
    """A gzip stream can only be read from its start, so each thread keeps its place in one."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.file = shard, gzip.GzipFile(shard.path)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
