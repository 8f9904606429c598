"""The whole `predict` command on one short file, beside a Python that only imports torch."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from race import OURS, NotMeasured, race


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.predict:
        raise NotMeasured("give --predict")
    results = []
    for model, media in options.predict:
        with tempfile.TemporaryDirectory() as folder:
            given = ["--data.manifest", media] if media.endswith(".csv") else [media]
            command = ["predict", "--ckpt_path", model, "--out", str(Path(folder) / "p.csv"), *given]
            contestants = {
                OURS: partial(python, "-m", "accent_torch", *command),
                "import torch": partial(python, "-c", "import torch"),
            }
            results.append(race(f"predict {Path(media).name}", contestants, None, options))
            print(f"  that is, {1 / results[-1]['ratio']:.2f} x its time")
    return results
