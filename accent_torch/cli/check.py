"""`accent-torch check`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.data.check import check_corpus
from accent_torch.errors import InputError


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="The manifest.")
    parser.add_argument("--data.manifest", help="The same.")
    parser.add_argument("--data.tier", default="", help="The TextGrid tier that holds the phones.")


def run(given: Namespace) -> int:
    if bool(given.file) == bool(given.data.manifest):
        raise InputError("Give one manifest.")
    print(report := check_corpus(Path(given.file or given.data.manifest), given.data.tier))
    return 1 if report.problems else 0
