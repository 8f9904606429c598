"""Accent classification from speech and from lips.

Nothing here imports torch until it is used, so that `--help` and the decoder processes start quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from accent_torch.errors import InputError

if TYPE_CHECKING:
    import torch

    from accent_torch.evaluation.result import Evaluation
    from accent_torch.model.base import Model
    from accent_torch.store.features import FeatureStore

__all__ = ["InputError", "evaluate", "fit", "load", "open_store"]


def fit(recipe: str | Path | None, corpus: Any, *, out: str | Path | None = None, **settings: Any) -> "Model":
    """Fit a recipe, as `accent-torch fit` does. Recordings that fail are left out, with a warning.

    Args:
        recipe: A name such as "phonetic-deep", a YAML file, or None if `frontend` and `head` are objects.
        corpus: A manifest's path, a list of dicts, a DataFrame or a `datasets.Dataset`, with speakers and labels.
        out: A folder for model.ckpt, fit.json and config.yaml.
        settings: `frontend`, `head` and `aligner`, each a dict of settings or an object of your own; `augmentation` and
            `encoder_training`, dicts; `seed`, `device`, `precision`, `max_epochs`, `learning_rate`, `sample_rate` and
            `verbose`; and the `--data.` options, such as `store` and `num_workers`.
    """
    from accent_torch.cli import fit as command
    from accent_torch.cli.keywords import python_job
    from accent_torch.model.calls import python_terms

    with python_terms(), python_job(recipe, corpus, settings) as job:
        return command.fit(job, out).warm()


def evaluate(
    recipe: str | Path | None,
    corpus: Any,
    protocol: str | None = None,
    *,
    folds: int | None = None,
    shortcuts: bool = True,
    out: str | Path | None = None,
    listening_key: str | Path | None = None,
    answers: str | Path | None = None,
    **settings: Any,
) -> "Evaluation":
    """Fit and score a recipe on different speakers, as `accent-torch evaluate` does. The rest is as for `fit`.

    Args:
        protocol: "holdout", "kfold" or "loso". By default holdout if the corpus has a split column, and else kfold.
        folds: The number of folds of kfold, by default 5.
        shortcuts: Check what duration, the pauses and the format score alone.
        out: A folder for report.html, metrics.json, predictions.csv and config.yaml.
        listening_key: The key that `accent-torch listen` wrote, to compare the model with listeners.
        answers: A file that a listener saved, or a folder of them.
    """
    from accent_torch.cli import evaluate as command
    from accent_torch.cli.keywords import own_options, python_job
    from accent_torch.evaluation.result import Evaluation
    from accent_torch.model.calls import python_terms

    with python_terms():
        given = own_options(
            command.add_options,
            protocol=protocol,
            folds=folds,
            shortcuts=shortcuts,
            out=out,
            listening_key=listening_key,
            answers=answers,
        )
        with python_job(recipe, corpus, settings, ["--folds"] * (folds is not None)) as job:
            report = command.evaluate(given, job)
    return Evaluation(report.metrics, report.predictions)


def load(checkpoint: str | Path, device: "str | torch.device | None" = None) -> "Model":
    """Open a checkpoint, on the GPU if there is one unless `device` says otherwise."""
    from accent_torch.model.calls import named_device, python_terms
    from accent_torch.model.checkpoint import read_checkpoint

    with python_terms():
        return read_checkpoint(Path(checkpoint)).to(named_device(device)).warm()


def open_store(path: str | Path, name: str = "") -> "FeatureStore":
    """Open a feature store as a torch `Dataset`. `name` chooses among several sets of features."""
    from accent_torch.store.features import FeatureStore

    return FeatureStore(path, name)
