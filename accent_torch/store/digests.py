"""Content hashes of input files, remembered so that an unchanged file is read only once."""

import hashlib
import stat
import threading
import time
from pathlib import Path

from accent_torch.errors import ItemError

_SETTLED_NS = 1_000_000_000  # a file written this recently could change again within one tick of its timestamps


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
                return hashlib.sha256(listing.encode()).hexdigest()[:32]
            if not stat.S_ISREG(status.st_mode):
                raise ItemError("not a file", str(path))
            # The change time moves even when a copy keeps the size and the modification time.
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
            if (known := self.known.get(str(path), "")).startswith(stamp):
                return known.removeprefix(stamp)
            settled = abs(time.time_ns() - status.st_ctime_ns) > _SETTLED_NS
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise ItemError("missing file", str(path)) from None
        except OSError as error:
            raise ItemError("read error", f"{path}: {error.strerror}") from None
        if settled:
            with self._lock:
                self.known[str(path)] = self._new[str(path)] = stamp + digest
        return digest

    def take_new(self) -> dict[str, str]:
        with self._lock:
            new, self._new = self._new, {}
        return new
