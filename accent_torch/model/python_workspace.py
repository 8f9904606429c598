"""The workspace of a Python call, whose process lives on and may itself define the front end."""

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accent_torch.alignment.recogniser import Transcriber
from accent_torch.data.manifest import Row
from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.frontends.base import FrontEnd


@dataclass
class PythonWorkspace(Workspace):
    kept: dict[object, FrontEnd] = field(default_factory=dict)  # the latest recogniser, with its loaded network

    def extract(self, frontend: FrontEnd, rows: Sequence[Row], *args: Any, **kwargs: Any) -> Extracted:
        if isinstance(frontend, Transcriber):
            if (kind := (*frontend.describe().values(), frontend.device, self.precision)) not in self.kept:
                self.kept.clear()
            frontend = self.kept.setdefault(kind, frontend)
        with ExitStack() as stack:
            in_memory = all(row.source and row.source.in_memory for row in rows)
            if not (in_memory or type(frontend).__module__.startswith("accent_torch.")):
                stack.enter_context(_importable_by_decoders(frontend))
            return super().extract(frontend, rows, *args, **kwargs)


@contextmanager
def _importable_by_decoders(frontend: FrontEnd) -> Iterator[None]:
    """They take `sys.path`, but without the working folder, which is where a notebook finds its own modules."""
    reader = frontend.reader()
    try:
        importable = b"__main__" not in pickle.dumps(reader)
    except (pickle.PicklingError, AttributeError, TypeError):
        importable = False
    if not importable:
        raise InputError(
            f"The decoder processes cannot import {type(frontend).__name__}'s reader. Define the reader and its pieces "
            "at the top level of a module, and not in the script or notebook that is running."
        )
    with ExitStack() as stack:
        for owner in (frontend, reader):
            top = owner.__module__.partition(".")[0]
            if top != "__main__" and (file := getattr(sys.modules.get(top), "__file__", None)):
                folder = str(Path(file).absolute().parents[Path(file).stem == "__init__"])
                if top != "accent_torch" and folder not in sys.path:
                    sys.path.append(folder)
                    stack.callback(sys.path.remove, folder)
        yield
