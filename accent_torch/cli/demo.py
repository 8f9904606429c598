"""`accent-torch demo`: both methods from start to finish, on a generated corpus or on the user's."""

import shlex
import shutil
import sys
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.main import main
from accent_torch.data.manifest import VIDEO_SUFFIXES, read_manifest
from accent_torch.data.synthetic import write_corpus
from accent_torch.formats.outputs import Outputs


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("manifest", nargs="?", help="Your corpus, in place of the generated one.")
    parser.add_argument("--out", default="accent-torch-demo", help="The folder for everything that it writes.")


def run(given: Namespace) -> int:
    """Evaluate and fit each method that the corpus allows, and show each command."""
    manifest, out = Path(given.manifest) if given.manifest else None, Path(given.out)
    # The demo script runs from a virtual environment that the user's shell has not activated.
    program = "accent-torch" if shutil.which("accent-torch") else shlex.join([sys.executable, "-m", "accent_torch"])
    own = manifest is not None
    if manifest is None:
        print(
            f"Writing a synthetic corpus to {out / 'synthetic'}: cartoon faces with two invented accents.", flush=True
        )
        with Outputs(out, "synthetic/") as outputs:
            write_corpus(outputs.staging / "synthetic")
        manifest = out / "synthetic" / "manifest.csv"
    rows = read_manifest(manifest)
    videos = [Path(row.path).suffix.lower() in VIDEO_SUFFIXES for row in rows]
    # Videos with neither alignments nor transcripts may well have no sound.
    speech = not all(videos) or any(row.alignment or row.transcript for row in rows)
    recipes = ["phonetic"] * speech + ["visual-paper"] * any(videos)

    statuses = []
    for recipe in recipes:
        common = ["--config", recipe, "--data.manifest", str(manifest), "--data.store", str(out / "store")]
        for command in ("evaluate", "fit"):
            arguments = [command, *common, "--out", str(out / recipe)]
            print(f"\n$ accent-torch {shlex.join(arguments)}", flush=True)
            statuses.append(main(arguments))
            if statuses[-1]:
                break
    if any(statuses):
        return 1
    if own:
        model = shlex.quote(str(out / recipes[0] / "model.ckpt"))
        print(f"\nNext, classify new recordings:\n  {program} predict --ckpt_path {model} --out predictions.csv FOLDER")
    else:
        print(
            "\nThose scores are on synthetic data, and say nothing about real speech.\n"
            f"Next, list your recordings in a CSV with path, speaker and label columns, like {manifest}, and run:\n"
            f"  {program} evaluate --config phonetic --data.manifest corpus.csv --out results\n"
            "For lips, use --config visual-paper; it needs no landmarks."
        )
    return 0
