"""Time whole commands on two large generated corpora, in CPU-seconds with their decoders.

    python scripts/scaling.py spans FOLDER
    python scripts/scaling.py evaluate FOLDER --beside OTHER_CHECKOUT

`spans` extracts one long recording as one row and as many. `evaluate` scores many rows whose features are stored,
first as `extract` leaves them, when the check for shortcuts has to read every file, and then again. The folder keeps
the inputs and the stores for the next run.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from generated_speech import ACCENTS, Babble, write_mp3, write_wav

from accent_torch.formats.files import write_csv
from accent_torch.formats.textgrids import write_textgrid

HERE = Path(__file__).resolve().parents[1]
_PHONES_PER_MINUTE, _ROWS_PER_SPEAKER = 610, 4
_AFTER_IMPORTS = """
import runpy, time
from accent_torch.cli import process
process.prepare()
import accent_torch.cli.extract, accent_torch.training.command_line
print(time.process_time())
runpy.run_module("accent_torch", run_name="__main__")
"""


def command(checkout: Path, name: str, manifest: Path, *options: object, imports: bool = True) -> float:
    """The CPU-seconds that it takes with the `phonetic` recipe, with or without those of importing the libraries."""
    line = [name, "--config", checkout / "configs/phonetic.yaml", "--data.manifest", manifest, *options]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, "-P", *(("-m", "accent_torch") if imports else ("-c", _AFTER_IMPORTS)), *map(str, line)],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
    )
    if done.returncode or "; 0 failed" not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    total = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return total if imports else total - float(done.stdout.split()[0])


def long_recording(folder: Path, minutes: float, span_seconds: float) -> Path:
    """A folder with manifests for each format: one of the whole recording, and one of its spans."""
    folder = folder / f"{minutes:g}-minutes-in-spans-of-{span_seconds:g}"
    if not (folder / "mp3-spans.csv").exists():
        samples, intervals = Babble(16_000).say(0, round(minutes * _PHONES_PER_MINUTE))
        write_textgrid(folder / "long.TextGrid", {"phones": intervals}, seconds := len(samples) / 16_000)
        edges = [round(0.013 + number * span_seconds * 1.001, 3) for number in range(int(seconds / span_seconds))]
        spans = [span for span in pairwise(edges) if span[1] < seconds]
        for kind, write in (("wav", write_wav), ("mp3", write_mp3)):
            write(folder / f"long.{kind}", samples, 16_000)
            for name, own in (("whole", [("", "")]), ("spans", spans)):
                rows = ([f"long.{kind}", "long.TextGrid", *span] for span in own)
                write_csv(folder / f"{kind}-{name}.csv", ["path", "alignment", "start", "end"], rows)
    return folder


def spans(options: argparse.Namespace) -> None:
    def extract(manifest: Path) -> float:
        with tempfile.TemporaryDirectory() as store:
            return command(options.checkout, "extract", manifest, "--out", store, imports=False)

    manifests = {"start-up": long_recording(options.folder, 0.2, 4) / "wav-whole.csv"}
    for minutes in options.minutes:
        folder = long_recording(options.folder, minutes, options.span_seconds)
        manifests |= {(minutes, file.stem): file for file in sorted(folder.glob("*.csv"))}
    rounds = [{name: extract(file) for name, file in manifests.items()} for _ in range(options.repeats)]
    cost = {name: median(own[name] for own in rounds) for name in manifests}
    print(f"CPU-seconds of `extract` after the imports, of which {(start_up := cost['start-up']):.2f} go on any file")
    for minutes, kind in ((minutes, kind) for minutes in options.minutes for kind in ("wav", "mp3")):
        whole, parts = cost[minutes, f"{kind}-whole"], cost[minutes, f"{kind}-spans"]
        print(
            f"{minutes:g} minutes of {kind}: {whole:.2f} as one row, {parts:.2f} as spans of {options.span_seconds:g} s"
            f": {parts / whole:.2f} x, or {(parts - start_up) / (whole - start_up):.2f} x without those"
        )


def many_rows(folder: Path, speakers: int, phones: int) -> Path:
    manifest = folder / f"{speakers}-speakers-{phones}-phones" / "corpus.csv"
    if not manifest.exists():
        babble, rows = Babble(8000), []
        for number in range(speakers * _ROWS_PER_SPEAKER):
            speaker, name = number // _ROWS_PER_SPEAKER, f"clips/{number}"
            samples, intervals = babble.say(speaker % ACCENTS, phones)
            write_textgrid(manifest.parent / f"{name}.TextGrid", {"phones": intervals}, len(samples) / 8000)
            write_wav(manifest.parent / f"{name}.wav", samples, 8000)
            rows.append([f"{name}.wav", f"{name}.TextGrid", f"s{speaker}", "abc"[speaker % ACCENTS], "fm"[speaker % 2]])
        write_csv(manifest, ["path", "alignment", "speaker", "label", "gender"], rows)
    return manifest


def evaluate(options: argparse.Namespace) -> None:
    manifest, costs = many_rows(options.folder, options.speakers, options.phones), []
    for checkout in filter(None, [options.checkout, options.beside]):
        store, out = (manifest.parent / f"{name}-{checkout.name}" for name in ("store", "report"))
        command(checkout, "extract", manifest, "--out", store)
        for added in (*store.glob("shortcuts"), *store.glob("Augmented*")):
            shutil.rmtree(added)
        line = checkout, "evaluate", manifest, "--data.store", store, "--out", out
        first, again = command(*line), median(command(*line) for _ in range(options.repeats))
        uar = json.loads((out / "metrics.json").read_text())["uar"]
        print(f"{checkout}: {first:.1f} CPU-seconds at first, {again:.1f} again; UAR {uar:.2%}", flush=True)
        costs.append((first, again))
    if options.beside:
        print("{:.2f} x its speed at first, {:.2f} x again".format(*(b / a for a, b in zip(*costs, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("work", choices=("spans", "evaluate"))
    add("folder", type=Path)
    add("--checkout", type=Path, default=HERE, help="the source tree to time (default: this one)")
    add("--beside", type=Path, help="another source tree, for `evaluate`")
    add("--minutes", type=float, nargs="+", default=[10, 40], help="for `spans` (default: %(default)s)")
    add("--span_seconds", type=float, default=5, help="for `spans` (default: %(default)s)")
    add("--speakers", type=int, default=2500, help="for `evaluate`, with four rows each (default: %(default)s)")
    add("--phones", type=int, default=100, help="in each row of `evaluate` (default: %(default)s)")
    add("--repeats", type=int, default=3, help="the median of this many runs is shown (default: %(default)s)")
    options = parser.parse_args()
    options.checkout, options.beside = (path and path.resolve() for path in (options.checkout, options.beside))
    {"spans": spans, "evaluate": evaluate}[options.work](options)


if __name__ == "__main__":
    main()
