"""Time the package beside its peers, on the same input in the same run, on the GPU if there is one.

    python scripts/peers --video videos.csv --speech aligned.csv --mediapipe VENV/bin/python --out peers.json

A row whose input or peer is missing is marked as not measured. docs/speed.md says what each row does.
"""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

from accent_torch.cli import process

ROWS = (
    "video",
    "descriptors",
    "vocabulary",
    "svm",
    "audio",
    "selection",
    "encoder",
    "transcribing",
    "training",
    "predict",
)
PEERS = ("scipy", "PyWavelets", "scikit-image", "scikit-learn", "faiss-cpu", "librosa", "praat-parselmouth")


def main() -> int:
    parser = argparse.ArgumentParser("python scripts/peers", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--video", type=Path, help="a manifest of whole videos of faces")
    add("--mediapipe", help="a Python that has mediapipe==0.10.21")
    add("--frame_rate", type=float, default=15.0, help="of the video row (default: %(default)s)")
    add("--speech", type=Path, help="a manifest of whole recordings with TextGrids")
    add("--transcribed", type=Path, nargs="+", help="manifests of whole recordings with transcripts")
    add("--encoder", default="openai/whisper-small", help="a Whisper model (default: %(default)s)")
    add("--points", type=int, default=1_000_000, help="of the vocabulary row (default: %(default)s)")
    add("--clips", type=int, nargs="+", default=[200, 10_000], help="of the svm row (default: %(default)s)")
    add("--predict", nargs=2, action="append", default=[], metavar=("MODEL", "MEDIA"), help="can be repeated")
    add(
        "--earlier",
        nargs=2,
        metavar=("CHECKOUT", "MODEL"),
        help="race predict with that version and a model of its own",
    )
    add("--repeats", type=int, default=5, help="timed runs of each contestant (default: %(default)s)")
    add("--seconds", type=float, default=400, help="a race starts no further round after this (default: %(default)s)")
    add("--out", type=Path, help="the JSON file to write")
    options = parser.parse_args()
    process.prepare()  # as the command line does

    import torch
    from race import Disagreement, NotMeasured

    from accent_torch.benchmark.machine import describe_machine, summarise_machine

    options.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    record = {
        "machine": describe_machine(options.device, *PEERS, "ctranslate2", "faster-whisper", "flash-kmeans", "torchkm"),
        "rows": [],
    }
    print(summarise_machine(record["machine"]))
    if options.device.type == "cpu":
        print("GPU column: not measured.")
    for name in options.rows:
        try:
            with torch.no_grad(), process.thread_for_each_core():
                record["rows"] += import_module(f"row_{name}").run(options)
        except (NotMeasured, ModuleNotFoundError, Disagreement) as error:
            status = "disagreement" if isinstance(error, Disagreement) else "not measured"
            print(f"\n{name}: {status}: {error}", flush=True)
            record["rows"].append({"work": name, status: str(error)})
        if options.out:
            options.out.write_text(json.dumps(record, indent=2) + "\n")
    return int(any("disagreement" in row for row in record["rows"]))


if __name__ == "__main__":
    sys.exit(main())
