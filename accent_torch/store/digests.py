"""Content hashes of input files, remembered so that an unchanged file is read only once."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path

from accent_torch.errors import ItemError

_SETTLED_NS = 1_000_000_000  # a file written this recently could change again within one tick of its timestamps


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def stamp_of(status: os.stat_result) -> str:
    """The change time moves even when a copy keeps the size and the modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "


class Digests:
    """Safe to call from several threads."""

    def __init__(self) -> None:
        self.known: dict[str, str] = {}  # path -> "size modified changed digest"
        self._new: dict[str, str] = {}
        self._lock = threading.Lock()

    def of(self, path: Path, folder_allowed: bool = False) -> str:
        try:
            status = path.stat()
            if folder_allowed and stat.S_ISDIR(status.st_mode):
                listing = "".join(f"{file.name} {self.of(file)}\n" for file in sorted(path.glob("*.pts")))
                return content_digest(listing.encode())
            if not stat.S_ISREG(status.st_mode):
                raise ItemError("not a file", str(path))
            return self._remembered(str(path), stamp_of(status), lambda: _file_digest(path))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise ItemError("missing file", str(path)) from None
        except OSError as error:
            raise ItemError("read error", f"{path}: {error.strerror}") from None

    def of_part(self, name: str, stamp: str, read: Callable[[], bytes]) -> str:
        """Of one recording in a shard, which has this stamp."""
        return self._remembered(name, stamp, lambda: content_digest(read()))

    def _remembered(self, name: str, stamp: str, compute: Callable[[], str]) -> str:
        if (known := self.known.get(name, "")).startswith(stamp):
            return known.removeprefix(stamp)
        settled = abs(time.time_ns() - int(stamp.split()[2])) > _SETTLED_NS
        digest = compute()
        if settled:
            with self._lock:
                self.known[name] = self._new[name] = stamp + digest
        return digest

    def take_new(self) -> dict[str, str]:
        with self._lock:
            new, self._new = self._new, {}
        return new
