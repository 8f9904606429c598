"""Downloads from the Hugging Face hub, which say what they fetch."""

import sys
from functools import partial
from pathlib import Path
from typing import Any


def snapshot(name: str, patterns: list[str]) -> Path:
    """The folder in the hub's cache that holds these files of a model. If it has them already, nothing is printed."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import DryRunError
    from tqdm.auto import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    download: Any = partial(snapshot_download, name, allow_patterns=patterns, ignore_patterns="*fp32*")
    try:
        missing = [file for file in download(dry_run=True, tqdm_class=Silent) if file.will_download]
    except DryRunError:  # the hub is out of reach
        return Path(download(local_files_only=True))
    if missing:
        size = f"{sum(file.file_size for file in missing) / 1e6:,.0f} MB, once"
        print(f"Fetching {name} from the Hugging Face hub ({size}) to {constants.HF_HUB_CACHE}.", file=sys.stderr)
    return Path(download(tqdm_class=None if missing and sys.stderr.isatty() else Silent))
