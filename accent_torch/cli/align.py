"""`accent-torch align`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment import steps
from accent_torch.alignment.aligner import Aligner
from accent_torch.alignment.outputs import TABLE, textgrid_names, write_alignments
from accent_torch.cli.job import Job, any_succeeded, remarks
from accent_torch.formats.outputs import Outputs
from accent_torch.model.checkpoint import read_aligner, write_checkpoint


def expand(options: list[str]) -> list[str]:
    return ["--model.aligner.wideband", "true", *options]  # no classifier reads these, so they may be the finest


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("media", nargs="*", help="Files and folders, in place of a manifest. An `alignment` column is not read.")
    add("--out", type=str, required=True, help="The folder for the TextGrids, alignments.csv and aligner.ckpt.")
    add("--ckpt_path", type=str | None, help="An aligner.ckpt or a model.ckpt. Without it, an aligner is trained.")


def run(given: Namespace, job: Job) -> None:
    rows = [row._replace(alignment="") for row in job.corpus.read(given.media)]
    outputs = Outputs(given.out, TABLE, *(names := textgrid_names(rows)), *["aligner.ckpt"] * (not given.ckpt_path))
    aligner = read_aligner(Path(given.ckpt_path)) if given.ckpt_path else job.recipe.aligner or Aligner()
    if given.ckpt_path:
        job.refuse_another_aligner(aligner, given.ckpt_path)
    for part in ("frontend", "head"):
        job.refuse(f"--model.{part}", False, "`align` uses only the aligner")
    aligner.to(job.device, non_blocking=True)
    with job.workspace(outputs.folder) as workspace:
        rows = steps.transcribe(workspace, aligner, rows)
        if not given.ckpt_path:
            steps.train_aligner(workspace, aligner, rows)
        aligned = steps.align(workspace, aligner, rows)
        said = remarks(workspace.extract(aligner.frames, rows, description="Reading"), aligner, aligned=True)
        if job.writes:
            with outputs:
                outputs.succeeded = any_succeeded(aligned.outcomes())
                write_alignments(outputs.staging, aligned, names, aligner.dictionary)
                if aligner.fitted and not given.ckpt_path:
                    write_checkpoint(outputs.staging / "aligner.ckpt", aligner)
    job.close("Aligned", aligned.outcomes(), said, outputs.folder)
