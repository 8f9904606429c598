"""The Lightning CLI behind every command that takes a recipe or a checkpoint."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from accent_torch.errors import InputError, Stopped
from accent_torch.extraction.passes import Pass
from accent_torch.extraction.progress import progress, shows_bars
from accent_torch.extraction.resources import choose_device, launched_ranks, started_by_srun, usable_cores
from accent_torch.extraction.workspace import Workspace
from accent_torch.media.batches import MediaBatch
from accent_torch.model.recipe import OPTIMIZATION, cause_of
from accent_torch.ops.precision import named_dtype
from accent_torch.training.module import AccentModule, EpochProgress, MediaDataModule, StoreWriter
from accent_torch.training.tuning import TRAINING_OPTIONS, KeepSigterm, early_stopping, fold_trainer

# Lightning's advice on things that are deliberate here.
_EXPECTED_WARNINGS = (
    ".*does not have many workers|.*infer the batch indices|.*LeafSpec|.*Using a DDP|.*is recommended to use"
    "|.*logging interval|.*exists and is not empty"
)
_LOGGERS = ("lightning.pytorch", "lightning.fabric")
_TRAINER_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "max_epochs": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
    "inference_mode": False,
}


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@contextmanager
def quiet_trainer(device: torch.device, settings: Mapping[str, Any], workspace: Workspace) -> Iterator[Trainer]:
    """For fine-tuning in a Python call: it is on one device, and it prints and writes nothing."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", _EXPECTED_WARNINGS + "|.*GPU available but not used|.*`srun` command")
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        own: dict[str, Any] = {name: settings[name] for name in TRAINING_OPTIONS if settings.get(name) is not None}
        own |= {"precision": "16-mixed"} if (workspace.precision, device.type) == (torch.float16, "cuda") else {}
        own |= {"accelerator": device.type, "devices": 1 if device.index is None else [device.index]}
        trainer: Any = fold_trainer(Trainer(**_TRAINER_DEFAULTS | own, plugins=[LightningEnvironment()]))
        trainer.callbacks.append(EpochProgress(workspace.progress))
        yield trainer


class AccentCLI(LightningCLI):
    """One branch of the command line's tree. `parse` adds the command's own options to it, and reads them all."""

    def __init__(self, parse: Callable[[Any], Any], fine_tunes: bool) -> None:
        for name in _LOGGERS:
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
        self._parse, self._fine_tunes = parse, fine_tunes
        super().__init__(
            AccentModule,
            MediaDataModule,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"exit_on_error": False},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_optimizer_args((torch.optim.Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)

    def optimization(self) -> dict[str, Any]:
        """The `class_path` and the `init_args` of --optimizer and --lr_scheduler, where they were given."""
        return {name: given.as_dict() for name in OPTIMIZATION if (given := self.config.get(name))}

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = self._parse(parser)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (MisconfigurationException, ValueError) as error:
            raise InputError(cause_of(error)) from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init.trainer
        given = settings.callbacks if isinstance(settings.callbacks, list) else list(filter(None, [settings.callbacks]))
        self._own_bar = any(isinstance(callback, ProgressBar) for callback in given)
        ours: list[Callback] = [StoreWriter(), KeepSigterm()]
        if settings.accelerator in ("auto", "gpu", "cuda", "mps"):
            settings.accelerator = "cpu" if choose_device(settings.accelerator).type == "cpu" else "gpu"
        if named_dtype(settings.precision) in (torch.float16, torch.bfloat16):  # the heads are never cast
            settings.precision = str(settings.precision).partition("-")[0] + "-mixed"
        if settings.strategy in ("auto", "ddp") and (str(settings.devices) != "1" or settings.num_nodes > 1):
            # Ranks wait for each other only once a pass ends, which on a large corpus can be hours apart.
            settings.strategy = DDPStrategy(timeout=timedelta(days=7))
        if "SLURM_NTASKS" in os.environ and not started_by_srun() and "TORCHELASTIC_RUN_ID" not in os.environ:
            if settings.num_nodes > 1:
                raise InputError("Several nodes need a process on each. Start the command with `srun`.")
            settings.plugins = settings.plugins or [LightningEnvironment()]
        elif started_by_srun() and launched_ranks() > 1 and not {"SLURM_NTASKS_PER_NODE", "WORLD_SIZE"} & {*os.environ}:
            raise InputError("Give `srun` --ntasks-per-node in place of --ntasks, equal to --trainer.devices.")
        if self._fine_tunes and settings.max_epochs:
            folder = Path(self.config["out"])
            usual = early_stopping(), ModelCheckpoint(folder / "checkpoints", "last", enable_version_counter=False)
            ours += [own for own in usual if not any(isinstance(callback, type(own)) for callback in given)]
            settings.enable_checkpointing, settings.logger = True, settings.logger or CSVLogger(folder, "logs")
        if settings.enable_progress_bar is not False and not self._own_bar and not shows_bars():
            ours.append(EpochProgress(progress))
        settings.callbacks = [*given, *ours]
        return super().instantiate_trainer(**kwargs)

    @contextmanager
    def launch(self) -> Iterator[Workspace]:
        """Start the other ranks. The workspace, which has no root yet, runs its passes through the trainer."""
        trainer, strategy, corpus = self.trainer, self.trainer.strategy, self.datamodule.corpus
        if isinstance(strategy.launcher, _MultiProcessingLauncher):
            raise InputError("Each rank must run the whole command. Give --trainer.strategy ddp, or leave it out.")
        ranks = trainer.num_devices * trainer.num_nodes
        if (launched := launched_ranks()) != ranks and (
            launched > 1 or (started_by_srun() and "TORCHELASTIC_RUN_ID" not in os.environ)
        ):
            raise InputError(
                f"{launched} processes were started for {ranks} devices. "
                "Make --trainer.devices times --trainer.num_nodes equal that."
            )
        strategy.connect(self.model)
        if strategy.launcher:
            strategy.launcher.launch(lambda: None, trainer=trainer)
        strategy.setup_environment()
        if corpus.num_workers is None:
            corpus.num_workers = max(1, usable_cores() // trainer.num_devices)
        hidden = self._own_bar or trainer.progress_bar_callback is None or not trainer.is_global_zero
        precision = named_dtype(trainer.precision) if self.config.trainer.precision else None
        place = trainer.global_rank, trainer.world_size
        share = f" (rank 0 of {ranks})" * (ranks > 1)

        def own_progress(description: str, total: int) -> Any:
            return progress(description + share, total, hidden)

        try:
            yield Workspace(Path(), corpus, *place, gather, own_progress, self._predict, precision)
        except Stopped as stop:
            if strategy.launcher:
                strategy.launcher.kill(stop.signal)
            raise

    def _predict(self, work: Pass, batches: Iterator[MediaBatch]) -> None:
        self.model.work, self.datamodule.batches = work, batches
        with ExitStack() as stack:
            if (bar := self.trainer.progress_bar_callback) and not self._own_bar:  # the workspace's counts rows
                bar.disable()
                stack.callback(bar.enable if self.trainer.is_global_zero else bar.disable)
            self.trainer.predict(self.model, self.datamodule, return_predictions=False)

    def saved_config(self) -> str:
        """Without the command's own options, so that it serves as the --config of any command."""
        recipe = self.config.clone()
        for option in vars(self.config).keys() - {"seed_everything", "trainer", "model", "data", *self.optimization()}:
            recipe.pop(option)
        return self.parser.dump(recipe, skip_unset=False, skip_validation=True)
