"""The LightningCLI behind every command that takes a recipe or a checkpoint."""

import logging
import re
import warnings
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from accent_torch.errors import InputError
from accent_torch.training.corpus import Corpus
from accent_torch.training.module import AccentModule
from accent_torch.training.scoring import Scoring
from accent_torch.training.tuning import early_stopping

# Lightning's advice on things that are deliberate here.
_EXPECTED_WARNINGS = (
    ".*args parameter is intended|.*does not have many workers|.*configure_optimizers. returned .None"
    "|.*predict returned None|.*LeafSpec|.*Using a DDP|.*is recommended to use"
    "|.*logging interval|.*exists and is not empty"
)


class AccentCLI(LightningCLI):
    def __init__(self, command: str, args: Sequence[str]) -> None:
        self.command = command
        if command == "align":  # no classifier reads these boundaries, so they may as well be the finest
            args = ["--model.aligner.wideband", "true", *args]
        defaults = {
            "accelerator": "gpu" if torch.cuda.is_available() else "cpu",  # not Apple's GPUs, which lack float64
            "devices": 1,
            "max_epochs": 0,
            "logger": False,
            "enable_checkpointing": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "use_distributed_sampler": False,
            "inference_mode": False,
        }
        super().__init__(
            AccentModule,
            Corpus,
            save_config_callback=None,
            trainer_defaults=defaults,
            seed_everything_default=0,
            parser_kwargs={"prog": f"accent-torch {command}", "exit_on_error": False},
            args=list(args),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.options = parser.add_method_arguments(Scoring, self.command, skip={"media"})
        if self.command in ("predict", "align"):
            parser.add_argument("media", nargs="*", help="Files and folders, in place of a manifest.")
            self.options.append("media")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init.trainer
        if settings.strategy in ("auto", "ddp") and (str(settings.devices) != "1" or settings.num_nodes > 1):
            # Ranks wait for each other only once extraction ends, which on a large corpus can be hours apart.
            kwargs["strategy"] = DDPStrategy(timeout=timedelta(days=7))
        if self.command == "fit" and settings.max_epochs:
            folder, given = Path(self.config["out"]), settings.callbacks or []
            given = given if isinstance(given, list) else [given]
            ours = early_stopping(), ModelCheckpoint(folder / "checkpoints", "last", enable_version_counter=False)
            settings.callbacks = given + [own for own in ours if not any(isinstance(c, type(own)) for c in given)]
            settings.enable_checkpointing, settings.logger = True, settings.logger or CSVLogger(folder, "logs")
        return super().instantiate_trainer(**kwargs)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (MisconfigurationException, ValueError) as error:
            # The parser wraps what a constructor raises in a list of the types that it tried.
            causes = re.findall(r"^  - (.+)", str(error), re.MULTILINE)
            raise InputError(causes[0] if causes else str(error)) from None

    def run(self) -> None:
        recipe = self.config.clone()
        for option in self.options:  # without them, the saved file serves as the --config of any command
            recipe.pop(option)
        saved = self.parser.dump(recipe, skip_unset=False, skip_validation=True)
        jobs = Scoring(self.trainer, self.model, self.datamodule, saved)
        getattr(jobs, self.command)(**{option: self.config[option] for option in self.options})


def run_command(command: str, args: Sequence[str]) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
    AccentCLI(command, args).run()
