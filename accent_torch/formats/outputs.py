"""The one way that a command's results reach their folder.

They are written aside, and take their places once the run has succeeded. Each folder has a record of what this program
wrote there, by content. A file that is not in it is the user's, or has been edited, and is never replaced.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Self

from accent_torch.errors import InputError

RECORD = ".accent-torch-outputs"


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:32]


class Outputs:
    """Inside `with`, write to `staging`. Earlier results under a claimed name go, if this run has none."""

    def __init__(self, folder: str | Path, *names: str) -> None:
        self.folder, self.staging = Path(folder), Path(folder) / f".partial-{uuid.uuid4().hex}"
        if self.folder.is_file():
            raise InputError(f"{self.folder} is a file. Give --out a folder.")
        self.succeeded = True  # the results of a run that has not are kept only if they replace nothing
        self.sources: dict[str, str] = {}  # what a file is about, where that is not plain from its name
        self._written: set[tuple[str, str]] = set()
        self._claimed: list[str] = []
        with suppress(FileNotFoundError):
            for line in (self.folder / RECORD).read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line that a crash has cut short
                    name, digest, source = json.loads(line)
                    if not PurePath(name).anchor and ".." not in PurePath(name).parts:
                        self._written.add((name, digest))
                        self.sources[name] = source
        self.claim(*names)
        self.folder.mkdir(parents=True, exist_ok=True)

    def _may_replace(self, name: str) -> bool:
        file = self.folder / name
        if not file.is_file():
            return not file.exists()
        return not file.stat().st_size or (name, _digest(file)) in self._written

    def _refusal(self, name: str) -> str:
        cause = (
            "has been edited since it was written"
            if name in self.sources
            else "was not written by this version of accent-torch"
        )
        return f"{self.folder / name} {cause}, so it is not replaced."

    def claim(self, *names: str) -> None:
        """Refuse now, before the work, if a file is in the way. A name that ends in / is a folder of results."""
        for name in names:
            inside = name.endswith("/")
            for own in [known for known in self.sources if known.startswith(name)] if inside else [name]:
                if not self._may_replace(own):
                    raise InputError(f"{self._refusal(own)} Move it, or give --out another name.")
                self._claimed.append(own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        names = [
            file.relative_to(self.staging).as_posix() for file in sorted(self.staging.rglob("*")) if file.is_file()
        ]
        if kind is None and self.succeeded and (taken := [name for name in names if not self._may_replace(name)]):
            raise InputError(f"{self._refusal(taken[0])} This run's results are in {self.staging}.")
        try:
            if kind is None and names and (self.succeeded or not any((self.folder / name).exists() for name in names)):
                self._commit(names)
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)

    def _commit(self, names: Sequence[str]) -> None:
        lines = [[name, _digest(self.staging / name), self.sources.get(name, "")] for name in names]
        with (self.folder / RECORD).open("ab") as record:  # only ever added to, so jobs can share a folder
            record.write("".join(f"\n{json.dumps(line)}" for line in lines).encode())
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.folder / name)
        for name in set(self._claimed).difference(names) if self.succeeded else ():
            if name in self.sources and self._may_replace(name):
                (self.folder / name).unlink(missing_ok=True)
