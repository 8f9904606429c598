"""What every command on a corpus works with: its options, its device, and its place among the ranks."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jsonargparse import ArgumentParser, Namespace
from rich.console import Console, RenderableType

from accent_torch.alignment.aligner import Aligner
from accent_torch.alignment.outputs import unknown_words
from accent_torch.cli.process import thread_for_each_core
from accent_torch.data.manifest import Row
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus, choose_device, launched_ranks
from accent_torch.extraction.workspace import Extracted, Workspace
from accent_torch.formats.files import is_writable
from accent_torch.formats.outputs import Outputs
from accent_torch.frontends.sound import SoundFrontEnd
from accent_torch.model.base import Model
from accent_torch.model.checkpoint import read_checkpoint
from accent_torch.model.predictions import summarise, summarise_notes
from accent_torch.model.recipe import OPTIMIZATION, Recipe
from accent_torch.ops.memory import limited_to

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PLAIN_OPTIONS = ("--data.", "--ckpt_path", "--out", "--id", "--transcript", "--import", "--by", "--priors")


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
    typed: Sequence[str] = ()  # the names of the options on the command line
    inputs: Any = None  # of a Python call, in place of a manifest
    sample_rate: int | None = None
    optimization: dict[str, Any] = field(default_factory=dict)  # --optimizer and --lr_scheduler

    @property
    def writes(self) -> bool:
        return not self.rootless.rank

    @property
    def epochs(self) -> int | None:
        return self.trainer.max_epochs if self.trainer else 0

    def read(self, media: Sequence[str] = ()) -> list[Row]:
        with self.rootless.progress("Listing the recordings", 1) as advance:
            rows = self.corpus.read(media or self.inputs, self.sample_rate)
            advance()
        return rows

    def say(self, text: RenderableType) -> None:
        (print if isinstance(text, str) else Console().print)(text)

    def warn(self, text: str) -> None:
        """Say what must not be missed."""
        self.say(text)

    def unfitted(self) -> Model:
        model = self.recipe.model()
        self.refuse("--model.aligner", (first := model.streams[0]).reads_phones, "this recipe reads no phones")
        self.refuse("--model.augmentation", isinstance(first.frontend, SoundFrontEnd), "this recipe hears no sound")
        for name in ("copies", "rooms"):
            self.refuse(f"--model.augmentation.{name}", first.head.window_rows, "this recipe learns from no copies")
        return model.to(self.device, non_blocking=True)

    def restore(self, ckpt_path: str) -> Model:
        restored, recipe = read_checkpoint(Path(ckpt_path)), self.recipe
        streams = zip(restored.streams, ("", "lips_"), strict=False)
        kept = {prefix + part: getattr(stream, part) for stream, prefix in streams for part in ("frontend", "head")}
        for part in ("frontend", "head", "lips_frontend", "lips_head"):
            if (given := getattr(recipe, part)) is not None and (
                part not in kept or given.describe() != kept[part].describe()
            ):
                raise InputError(
                    f"{ckpt_path} has another {part} than the one given. Leave out --config and --model.{part}."
                )
        self.refuse_another_aligner(restored.streams[0].aligner, ckpt_path)
        return restored.to(self.device, non_blocking=True)

    def refuse_another_aligner(self, kept: Aligner, ckpt_path: str) -> None:
        given = self.recipe.aligner
        typed = [name.rpartition(".")[2] for name in self.typed if name.startswith("--model.aligner")]
        same = given is None or all(given.describe().get(name) == kept.describe().get(name) for name in typed)
        if not same or (
            given
            and given.lexicon
            and not (len(given.entries) == len(kept.entries) and given.entries.equal(kept.entries))
        ):
            raise InputError(
                f"--model.aligner cannot change the aligner or the lexicon in {ckpt_path}. Give it when fitting."
            )

    def refuse(self, option: str, unless: object, reason: str) -> None:
        """An option that was typed must have an effect."""
        if not unless and (typed := [name for name in self.typed if f"{name}.".startswith(f"{option}.")]):
            raise InputError(f"{typed[0]} would have no effect: {reason}. Leave it out.")

    def refuse_idle_tuning(self) -> None:
        self.refuse("--model.learning_rate", self.epochs, "it is that of fine-tuning, with --trainer.max_epochs")
        training = self.recipe.encoder_training
        self.refuse("--model.learning_rate", not training, "the encoder has --model.encoder_training.learning_rate")
        for name in OPTIMIZATION:
            self.refuse(f"--{name}", training, "it is for training the encoder, with --config phonetic-tuned")
        if training:
            own = "--model.encoder_training"
            self.refuse(f"{own}.learning_rate", "optimizer" not in self.optimization, "--optimizer has its own `lr`")
            self.refuse(f"{own}.rank", training.learn == "adapters", f"{own}.learn is not adapters")
            self.refuse(f"{own}.top_layers", training.learn == "top", f"{own}.learn is not top")

    def trains_encoder(self) -> bool:
        if self.recipe.encoder_training and not self.epochs:
            raise InputError("This recipe trains the encoder. Give --trainer.max_epochs, or --config phonetic-deep.")
        return bool(self.recipe.encoder_training)

    @contextmanager
    def workspace(self, near: Path | None) -> Iterator[Workspace]:
        """What no store takes goes in the folder `near`, if any: on a real disk, and where every node can reach it."""
        with ExitStack() as stack:
            scratch = None
            if near and self.writes:
                scratch = stack.enter_context(
                    tempfile.TemporaryDirectory(None, ".features-", near if is_writable(near) else None, True)
                )
            spare = near and Path(self.rootless.gather(scratch)[0]).absolute()
            root = Path(self.corpus.store).absolute() if self.corpus.store else spare
            assert root
            yield replace(self.rootless, root=root, spare=spare)
            self.rootless.gather(None)  # other ranks may still be reading

    def close(
        self,
        verb: str,
        outcomes: Sequence[tuple[Row, object]],
        remarks: Sequence[str],
        written: Path | None,
        noun: str = "recordings",
    ) -> None:
        """Print the summary."""
        if self.writes:
            self.sum_up(verb, outcomes, remarks, noun)
            if not any_succeeded(outcomes):
                raise InputError("No recording succeeded, so no earlier result was replaced.")
            if written:
                self.say(f"Wrote {written}")

    def sum_up(
        self, verb: str, outcomes: Sequence[tuple[Row, object]], remarks: Sequence[str] = (), noun: str = "recordings"
    ) -> None:
        failed = any(isinstance(outcome, Failure) for _, outcome in outcomes)
        (self.warn if failed or remarks else self.say)("\n".join([summarise(verb, outcomes, noun), *remarks]))


def beside(outputs: Outputs | None) -> Path:
    """Where a job's temporary features go."""
    return outputs.folder if outputs else Path(tempfile.gettempdir())


def any_succeeded(outcomes: Iterable[tuple[Row, object]]) -> bool:
    return not all(isinstance(outcome, Failure) for _, outcome in outcomes)


def remarks(
    extracted: Extracted, aligner: Aligner, notes: Iterable[tuple[Row, str]] | None = None, aligned: bool = False
) -> list[str]:
    """On the rows that were used only in part, and the unknown words of the aligned ones, or of all if `aligned`."""
    found = summarise_notes(
        ((extracted.rows[at], note) for at, note in extracted.notes().items()) if notes is None else notes
    )
    if unknown := unknown_words([r for r in extracted.rows if aligned or r.aligned or r.phones or r.failure], aligner):
        listed = ", ".join(unknown[:20]) + f" and {len(unknown) - 20} more" * (len(unknown) > 20)
        found.append(f"Not in the lexicon, so pronounced by guess where possible: {listed}")
    return found


@contextmanager
def start_job(
    command: str, options: Sequence[str], parse: Callable[[ArgumentParser], Namespace]
) -> Iterator[tuple[Namespace, Job]]:
    """`options` are those that were typed."""
    typed = [word.partition("=")[0].replace(".init_args", "") for word in options if word.startswith("-")]
    with ExitStack() as stack:
        # Importing Lightning takes longer than classifying a few recordings.
        if (
            command in ("predict", "explain")
            and launched_ranks() == 1
            and all(name.startswith(_PLAIN_OPTIONS) for name in typed)
        ):
            (parser := ArgumentParser(exit_on_error=False)).add_class_arguments(Corpus, "data")
            corpus = Corpus(**(given := parse(parser)).data)
            job = Job(corpus, choose_device(), Workspace(Path(), corpus, progress=progress))
        else:
            from accent_torch.training.command_line import AccentCLI

            cli = AccentCLI(parse, fine_tunes=command == "fit")
            given, workspace, device = cli.config, stack.enter_context(cli.launch()), cli.trainer.strategy.root_device
            job = Job(
                cli.datamodule.corpus, device, workspace, cli.model.recipe, int(given.seed_everything), cli.trainer
            )
            job.config, job.typed, job.optimization = cli.saved_config(), typed, cli.optimization()
        learns = command in ("fit", "evaluate", "paper")
        job.refuse("--trainer.max_epochs", learns or not job.epochs, f"`{command}` fine-tunes nothing")
        for option in ("model.learning_rate", "model.encoder_training", *OPTIMIZATION):
            job.refuse(f"--{option}", learns, f"`{command}` fine-tunes nothing")
        job.refuse("--model.augmentation", learns, f"`{command}` fits nothing")
        job.refuse_idle_tuning()
        with limited_to(job.corpus.batch_mb), thread_for_each_core():
            yield given, job
