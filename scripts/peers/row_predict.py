"""The whole `predict` command beside a Python that only imports torch, or beside an earlier version."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from race import OURS, NotMeasured, race


def python(*arguments: str, path: str = "") -> None:
    environment = os.environ | ({"PYTHONPATH": path} if path else {})
    subprocess.run([sys.executable, "-P", *arguments], check=True, capture_output=True, env=environment)


def predict(model: str, media: str, checkout: str = "") -> None:
    given = ["--data.manifest", media] if media.endswith(".csv") else [media]
    with tempfile.TemporaryDirectory() as folder:
        out = str(Path(folder) / "p.csv")
        python("-m", "accent_torch", "predict", "--ckpt_path", model, "--out", out, *given, path=checkout)


def run(options: Namespace) -> list[dict[str, Any]]:
    if not options.predict:
        raise NotMeasured("give --predict")
    results = []
    for model, media in options.predict:
        contestants = {OURS: partial(predict, model, media)}
        if options.earlier:
            checkout, its_model = options.earlier
            contestants["the earlier version"] = partial(predict, its_model, media, checkout)
        else:
            contestants["import torch"] = partial(python, "-c", "import torch")
        results.append(race(f"predict {Path(media).name}", contestants, None, options))
        print(f"  that is, {1 / results[-1]['ratio']:.2f} x its time")
    return results
