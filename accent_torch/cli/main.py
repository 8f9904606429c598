"""The tree of commands. Only the chosen one is imported, since torch and Lightning take seconds."""

import argparse
import inspect
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli import imports, process
from accent_torch.cli.recipes import HelpFormatter, recipe_list, with_recipe_paths
from accent_torch.errors import InputError, Stopped

COMMANDS = {
    "demo": "Run both methods on a generated corpus, or on yours.",
    "manifest": "Write a manifest for a corpus in a known layout.",
    "check": "Report what is wrong with a corpus.",
    "fit": "Fit a recipe, and write OUT/model.ckpt.",
    "validate": "Score a model on the validation split, or on every row.",
    "test": "Score a model on the test split, or on every row.",
    "evaluate": "Fit and score a recipe on different speakers.",
    "predict": "Classify recordings.",
    "extract": "Fill a feature store, continuing where an earlier run stopped.",
    "export": "Write embeddings or stored features as Parquet or NumPy files.",
    "align": "Write TextGrids from transcripts.",
    "mouths": "Write steady mouth videos and their landmarks, for lip-reading tools.",
    "explain": "Show what decided the accent of a recording.",
    "listen": "Build a blind listening test that opens in a browser.",
    "paper": "Run a paper's whole protocol.",
    "benchmark": "Time each stage and each recipe.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    process.prepare()
    line = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with process.stoppable():
            return _run(line) or 0
    except Stopped as stop:
        resumed = shlex.join(["accent-torch", *line, *stop.resume_options])
        print(f"Stopped by {stop.signal.name}, with no result replaced. To go on:\n  {resumed}", file=sys.stderr)
        return 128 + stop.signal
    except (InputError, argparse.ArgumentError) as error:
        print(imports.with_hint(str(error)), file=sys.stderr)
        return 1 if isinstance(error, InputError) else 2
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        return 1
    except (KeyboardInterrupt, SystemExit) as error:
        if isinstance(error, SystemExit) and not isinstance(error.__context__, KeyboardInterrupt):  # as from Lightning
            raise
        return 130


def _tree(command: str = "", branch: ArgumentParser | None = None) -> ArgumentParser:
    tree = ArgumentParser(
        prog="accent-torch",
        description="Accent classification from speech and from lips.",
        epilog=recipe_list(),
        version=version("accent-torch"),
        formatter_class=HelpFormatter,
        exit_on_error=False,
    )
    branches = tree.add_subcommands(dest="command")
    for name, summary in COMMANDS.items():
        own = branch if branch and name == command else ArgumentParser()
        own.description, own.formatter_class = summary, HelpFormatter
        branches.add_subcommand(name, own, help=summary)
    return tree


def _run(arguments: list[str]) -> int | None:
    command, *options = arguments
    if command.startswith("-"):
        _tree().parse_args([command])
    if command not in COMMANDS:
        raise InputError(f'"{command}" is not a command. The commands are: {", ".join(COMMANDS)}.')
    module = import_module(f"accent_torch.cli.{command}")

    def parse(branch: ArgumentParser) -> Namespace:
        module.add_options(branch)
        return _tree(command, branch).parse_args([command, *options])[command]

    if "job" not in inspect.signature(module.run).parameters:
        return module.run(parse(ArgumentParser(exit_on_error=False)))

    from accent_torch.cli.job import start_job

    def parse_with_imports(branch: ArgumentParser) -> Namespace:
        imports.add_option(branch)
        imports.import_modules((given := parse(branch))["import"] or ())  # those of a config file
        return given

    imports.import_named(options)
    typed, options = options, with_recipe_paths(getattr(module, "expand", list)(options))
    with start_job(command, typed, parse_with_imports) as (given, job):
        return module.run(given, job)
