"""`accent-torch fit`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.alignment.outputs import unknown_words
from accent_torch.cli.job import Job, beside, remarks
from accent_torch.data import splits
from accent_torch.errors import Failure, InputError, Stopped
from accent_torch.evaluation.folds import extract_for_folds
from accent_torch.extraction.workspace import Workspace
from accent_torch.formats.files import as_json, write_file
from accent_torch.formats.outputs import Outputs
from accent_torch.model.base import Model
from accent_torch.model.checkpoint import is_resumable


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=str, required=True, help="The folder for model.ckpt.")
    parser.add_argument(
        "--ckpt_path", type=str | None, help="The checkpoints/last.ckpt of a fine-tuning run, to resume it."
    )


def run(given: Namespace, job: Job) -> None:
    if given.ckpt_path:
        if not is_resumable(Path(given.ckpt_path)):
            raise InputError(
                f"{given.ckpt_path} cannot be resumed. Give the checkpoints/last.ckpt of a fine-tuning run."
            )
        if not job.epochs:
            raise InputError("To resume, also give --trainer.max_epochs.")
    last = Path(given.out) / "checkpoints" / "last.ckpt"
    if job.epochs and last.exists() and not is_resumable(last):
        raise InputError(f"{last} was not written by accent-torch, so it is not replaced. Give --out another name.")
    earlier = last.exists() and last.stat().st_mtime_ns
    try:
        fit(job, given.out, given.ckpt_path)
    except Stopped as stop:
        stop.resume_options = ["--ckpt_path", str(last)] * (last.exists() and last.stat().st_mtime_ns != earlier)
        raise


def fit(job: Job, out: str | Path | None, resumed: str | None = None) -> Model:
    """The body of both the command and the Python call."""
    model, trains_encoder = job.unfitted(), job.trains_encoder()
    if job.epochs:
        from accent_torch.training.encoder import EncoderTuning
        from accent_torch.training.tuning import FineTuning, refuse_if_untunable  # they import Lightning

        refuse_if_untunable(model)
    rows, outputs = job.read(), None if out is None else Outputs(out, "model.ckpt", "fit.json", "config.yaml")
    splits.refuse(splits.split_problems(rows))
    rows = [rows[index] for index in splits.in_splits(rows, "train", "validation")]
    splits.refuse(splits.training_problems(rows))
    with job.workspace(beside(outputs)) as workspace:
        (extracted,) = extract_for_folds(model, workspace, rows, [])
        with workspace.progress("Fitting", 1) as advance:
            chosen = model.fit(extracted, job.seed)
            advance()
        _take_first_ranks(model, workspace)
        if trains_encoder and job.trainer:
            tuning = EncoderTuning(model.streams[0], extracted, workspace, job.recipe, job.seed, job.optimization)
            extracted, chosen = tuning.run(job.trainer, chosen, resumed)
        model.complete(workspace, extracted)
        if job.epochs and job.trainer and not trains_encoder:
            chosen |= FineTuning(model, extracted, job.seed, job.recipe.learning_rate).run(job.trainer, resumed)
        outcomes, said = extracted.outcomes(), remarks(extracted, aligner := model.streams[0].aligner)
        model.record = {
            "chosen": chosen,
            "failed": {row.id: str(result) for row, result in outcomes if isinstance(result, Failure)},
            "notes": {rows[index].id: note for index, note in extracted.notes().items()},
            "unknown_words": unknown_words(extracted.rows, aligner),
        }
    if outputs and job.writes:
        with outputs:
            model.save(outputs.staging / "model.ckpt")
            write_file(outputs.staging / "fit.json", as_json(model.record))
            write_file(outputs.staging / "config.yaml", job.config)
    if job.writes and (tuned := chosen.get("fine_tuning")):
        losses = "from {solved:.4f} to {best:.4f}".format(**tuned["validation_loss"])
        job.say(
            f"Fine-tuning took the validation loss {losses}, at epoch {tuned['best_epoch']}."
            if tuned["best_epoch"]
            else "Fine-tuning did not lower the validation loss, so the solved model is kept."
        )
    if job.writes and (trained := chosen.get("encoder_training")):
        scores = (
            f"the validation {name} from {own['frozen']:.3f} to {own['best']:.3f}"
            for name, own in trained["validation"].items()
        )
        job.say(
            f"Training the encoder took {' and '.join(scores)}, at epoch {trained['best_epoch']}."
            if trained["best_epoch"]
            else "Training the encoder did not lower the validation loss, so the frozen encoder is kept."
        )
    job.close("Fitted on", outcomes, said, outputs.folder / "model.ckpt" if outputs else None)
    return model


def _take_first_ranks(model: Model, workspace: Workspace) -> None:
    """GPUs add in no fixed order, so their heads may differ, even in what they chose."""
    if workspace.ranks > 1:
        own = None if workspace.rank else {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        model.load_state_dict(workspace.gather(own)[0])
