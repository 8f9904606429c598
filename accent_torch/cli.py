"""The `accent-torch` command. Each command imports only what it needs, since torch and Lightning take seconds."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from accent_torch import usage
from accent_torch.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    # Idle OpenMP threads spin for milliseconds by default, which starves the decoders and any other job on the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # The collector would walk torch's million objects many times during the imports, and again on the way out.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal cannot show must not end the job
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, argparse.ArgumentError) as error:
        print(error, file=sys.stderr)
        return 1 if isinstance(error, InputError) else 2
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    command, *options = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(version("accent-torch") if command == "--version" else usage.overview())
        return 0
    if command not in usage.COMMANDS:
        raise InputError(f'"{command}" is not a command. The commands are: {", ".join(usage.COMMANDS)}.')
    if command in _PLAIN_COMMANDS or command in _OWN_MODULES:
        parser = argparse.ArgumentParser(f"accent-torch {command}", description=usage.COMMANDS[command][1])
        run = _PLAIN_COMMANDS.get(command) or import_module(f"accent_torch.commands.{command}").run
        return run(parser, options)
    if not options or {"-h", "--help"} & set(options):
        print(usage.command_help(command))
        return 0 if options else 2
    options = ["--help" if option == "--help-all" else option for option in _with_recipe_paths(options)]
    if command in ("predict", "extract") and getattr(import_module("accent_torch.commands.alone"), command)(options):
        return 0

    from accent_torch.training.command_line import run_command

    run_command(command, options)
    return 0


def _with_recipe_paths(options: Sequence[str]) -> list[str]:
    """Replace the names of shipped recipes by their files."""
    options = [
        part for option in options for part in (option.split("=", 1) if option.startswith("--config=") else [option])
    ]
    recipes = usage.recipes()
    for index, name in enumerate(options[1:], 1):
        if options[index - 1] in ("--config", "-c"):
            if name not in recipes and not Path(name).is_file():
                raise InputError(f'"{name}" is neither a file nor a recipe. The recipes are: {", ".join(recipes)}.')
            options[index] = str(recipes.get(name, name))
    return options


def _demo(parser: argparse.ArgumentParser, options: list[str]) -> int:
    parser.add_argument("manifest", nargs="?", type=Path, help="your corpus, in place of the generated one")
    parser.add_argument("--out", type=Path, default=Path("accent-torch-demo"), help="default: %(default)s")
    parsed = parser.parse_args(options)

    from accent_torch.demo import run_demo

    return run_demo(parsed.manifest, parsed.out, main)


def _manifest(parser: argparse.ArgumentParser, options: list[str]) -> int:
    from accent_torch.data.corpora import LAYOUTS, write_manifest

    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "kinds:\n" + "\n".join(f"  {name:14}{read.__doc__}" for name, read in LAYOUTS.items())
    parser.add_argument("kind", choices=LAYOUTS)
    parser.add_argument("source", type=Path, help="the corpus's folder or, for common-voice, one of its TSV files")
    parser.add_argument("--out", type=Path, required=True, help="the manifest to write; it must not exist")
    parser.add_argument("--labels", type=Path, help='a table with "speaker" and "label" columns')
    parser.add_argument(
        "--speaker", metavar="REGEX", help="finds the speaker in a file's path; its first group, if any"
    )
    parsed = parser.parse_args(options)
    print(write_manifest(parsed.kind, parsed.source, parsed.out, parsed.labels, parsed.speaker))
    return 0


def _check(parser: argparse.ArgumentParser, options: list[str]) -> int:
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("file", nargs="?", type=Path, help="the manifest")
    given.add_argument("--data.manifest", dest="manifest", type=Path, help="the same")
    parser.add_argument("--data.tier", dest="tier", default="", help="the TextGrid tier that holds the phones")
    parsed = parser.parse_args(options)

    from accent_torch.evaluation.check import check_corpus

    report = check_corpus(parsed.file or parsed.manifest, parsed.tier)
    print(report)
    return 1 if report.problems else 0


_PLAIN_COMMANDS = {"demo": _demo, "manifest": _manifest, "check": _check}
_OWN_MODULES = ("benchmark", "explain", "listen", "paper")
