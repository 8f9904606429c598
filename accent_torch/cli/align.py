"""`accent-torch align`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment import steps
from accent_torch.alignment.aligner import Aligner
from accent_torch.alignment.outputs import TABLE, refuse_to_overwrite, textgrid_names, unknown_words, write_alignments
from accent_torch.cli.job import Job
from accent_torch.model.checkpoint import read_aligner, write_checkpoint


def expand(options: list[str]) -> list[str]:
    return ["--model.aligner.wideband", "true", *options]  # no classifier reads these, so they may be the finest


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("media", nargs="*", help="Files and folders, in place of a manifest. An `alignment` column is not read.")
    add("--out", type=str, required=True, help="The folder for the TextGrids, alignments.csv and aligner.ckpt.")
    add("--ckpt_path", type=str | None, help="An aligner.ckpt or a model.ckpt. Without it, an aligner is trained.")


def run(given: Namespace, job: Job) -> None:
    rows, folder = [row._replace(alignment="") for row in job.corpus.read(given.media)], job.folder(given.out, TABLE)
    refuse_to_overwrite(folder, names := textgrid_names(rows))
    aligner = read_aligner(Path(given.ckpt_path)) if given.ckpt_path else job.recipe.aligner or Aligner()
    aligner.to(job.device, non_blocking=True)
    with job.workspace(folder) as workspace:
        rows = steps.transcribe(workspace, aligner, rows)
        if not given.ckpt_path:
            steps.train_aligner(workspace, aligner, rows)
        aligned = steps.align(workspace, aligner, rows)
        if job.writes:
            write_alignments(folder, aligned, names, aligner.dictionary)
            if aligner.fitted and not given.ckpt_path:
                write_checkpoint(folder / "aligner.ckpt", aligner)
    job.close("Aligned", aligned.outcomes(), unknown_words(rows, aligner), folder)
