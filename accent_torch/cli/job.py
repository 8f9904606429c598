"""What every command on a corpus works with: its options, its device, and its place among the ranks."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.process import thread_for_each_core
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus, choose_device
from accent_torch.extraction.workspace import Workspace
from accent_torch.model.checkpoint import read_checkpoint
from accent_torch.model.classifier import Model
from accent_torch.model.predictions import summarise
from accent_torch.model.recipe import Recipe
from accent_torch.ops.memory import limited_to

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PLAIN_OPTIONS = ("--data.", "--ckpt_path", "--out", "--id", "--transcript")


@dataclass
class Job:
    """Every rank runs the whole command, and the first writes its outputs."""

    corpus: Corpus
    device: torch.device
    rootless: Workspace
    recipe: Recipe = field(default_factory=Recipe)
    seed: int = 0
    trainer: "Trainer | None" = None
    config: str = ""  # every setting, as YAML

    @property
    def writes(self) -> bool:
        return not self.rootless.rank

    @property
    def epochs(self) -> int | None:
        return self.trainer.max_epochs if self.trainer else 0

    def unfitted(self) -> Model:
        return self.recipe.model().to(self.device, non_blocking=True)

    def restore(self, ckpt_path: str) -> Model:
        restored = read_checkpoint(Path(ckpt_path))
        if self.recipe.head is not None and self.writes:
            models = self.recipe.model(), restored
            wanted, found = ([(s.frontend.describe(), s.head.describe()) for s in m.streams] for m in models)
            if wanted != found:
                print(f"Using the recipe in {ckpt_path}, which differs from the one given.")
        return restored.to(self.device, non_blocking=True)

    def folder(self, out: str | Path, *names: str) -> Path:
        """Make the folder before the work starts, and see that none of these outputs would replace the manifest."""
        folder, manifest = Path(out), self.corpus.manifest
        if manifest and Path(manifest).resolve() in [(folder / name).resolve() for name in names]:
            raise InputError(f"The results would replace the manifest {manifest}. Give --out another name.")
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give --out a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @contextmanager
    def workspace(self, near: Path) -> Iterator[Workspace]:
        """Without a store, features go in the folder `near`: on a real disk, and where every node can reach them."""
        with ExitStack() as stack:
            root = self.corpus.store
            if root is None and self.writes:
                root = stack.enter_context(tempfile.TemporaryDirectory(None, ".features-", near, True))
            yield replace(self.rootless, root=Path(self.rootless.gather(root)[0]).absolute())
            self.rootless.gather(None)  # other ranks may still be reading

    def close(
        self, verb: str, outcomes: Sequence[tuple[Row, object]], unknown: Sequence[str], written: Path | None
    ) -> None:
        """Print the summary, with the words that the lexicon lacks."""
        if not self.writes:
            return
        if unknown:
            listed = ", ".join(unknown[:20]) + f" and {len(unknown) - 20} more" * (len(unknown) > 20)
            print(f"Not in the lexicon, so they cast no vote: {listed}")
        print(summarise(verb, outcomes) + (f"\nWrote {written}" if written else ""))
        if all(isinstance(outcome, Failure) for _, outcome in outcomes):
            raise InputError("No recording succeeded.")


def _needs_trainer(command: str, options: Sequence[str]) -> bool:
    """Importing Lightning takes longer than classifying a few recordings."""
    launched = any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))
    plain = all(word.startswith(_PLAIN_OPTIONS) for word in options if word.startswith("-"))
    return launched or not plain or command not in ("predict", "explain")


@contextmanager
def start_job(
    command: str, options: Sequence[str], parse: Callable[[ArgumentParser], Namespace]
) -> Iterator[tuple[Namespace, Job]]:
    if _needs_trainer(command, options):
        from accent_torch.training.command_line import AccentCLI

        cli = AccentCLI(parse, fine_tunes=command == "fit")
        given, workspace, device = cli.config, cli.launch(), cli.trainer.strategy.root_device
        job = Job(
            cli.datamodule.corpus,
            device,
            workspace,
            cli.model.recipe,
            int(given.seed_everything),
            cli.trainer,
            cli.saved_config(),
        )
    else:
        (parser := ArgumentParser(exit_on_error=False)).add_class_arguments(Corpus, "data")
        corpus = Corpus(**(given := parse(parser)).data)
        job = Job(corpus, choose_device(), Workspace(Path(), corpus, progress=progress))
    with limited_to(job.corpus.batch_mb), thread_for_each_core():
        yield given, job
