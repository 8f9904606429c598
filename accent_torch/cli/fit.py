"""`accent-torch fit`."""

import json
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment.outputs import unknown_words
from accent_torch.cli.job import Job
from accent_torch.data import splits
from accent_torch.errors import Failure, InputError
from accent_torch.evaluation.folds import extract_for_folds
from accent_torch.formats.files import write_file
from accent_torch.model.checkpoint import refuse_unless_resumable, write_checkpoint
from accent_torch.training.tuning import FineTuning, refuse_if_untunable


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=str, required=True, help="The folder for model.ckpt.")
    parser.add_argument(
        "--ckpt_path", type=str | None, help="The checkpoints/last.ckpt of a fine-tuning run, to resume it."
    )


def run(given: Namespace, job: Job) -> None:
    if given.ckpt_path:
        refuse_unless_resumable(Path(given.ckpt_path))
        if not job.epochs:
            raise InputError("To resume, also give --trainer.max_epochs.")
    model = job.unfitted()
    if job.epochs:
        refuse_if_untunable(model)
    rows, folder = job.corpus.read(), job.folder(given.out, "fit.json", "config.yaml")
    splits.refuse(splits.split_problems(rows))
    rows = [rows[index] for index in splits.in_splits(rows, "train", "validation")]
    splits.refuse(splits.training_problems(rows))
    with job.workspace(folder) as workspace:
        (extracted,) = extract_for_folds(model, workspace, rows, [])
        with workspace.progress("Fitting", 1) as advance:
            chosen = model.fit(extracted, job.seed)
            advance()
        if workspace.ranks > 1:  # GPUs add in no fixed order, so their heads may differ, even in what they chose
            own = {name: tensor.cpu() for name, tensor in model.state_dict().items()} if job.writes else None
            model.load_state_dict(workspace.gather(own)[0])
        model.complete(workspace, extracted)
        if job.epochs and job.trainer:
            chosen |= FineTuning(model, extracted, job.seed, job.recipe.learning_rate).run(job.trainer, given.ckpt_path)
    outcomes, unknown = extracted.outcomes(), unknown_words(extracted.rows, model.streams[0].aligner)
    if job.writes:
        write_checkpoint(folder / "model.ckpt", model)
        failed = {row.id: str(result) for row, result in outcomes if isinstance(result, Failure)}
        record = {"chosen": chosen, "failed": failed, "unknown_words": unknown}
        write_file(folder / "fit.json", json.dumps(record, indent=2, ensure_ascii=False) + "\n")
        write_file(folder / "config.yaml", job.config)
        if tuned := chosen.get("fine_tuning"):
            losses = "from {solved:.4f} to {best:.4f}".format(**tuned["validation_loss"])
            print(
                f"Fine-tuning took the validation loss {losses}, at epoch {tuned['best_epoch']}."
                if tuned["best_epoch"]
                else "Fine-tuning did not lower the validation loss, so the solved model is kept."
            )
    job.close("Fitted on", outcomes, unknown, folder / "model.ckpt")
