"""`accent-torch listen`."""

from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli.check import add_label_options
from accent_torch.errors import InputError
from accent_torch.extraction.resources import Corpus
from accent_torch.listening.build import build_test


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data.manifest", type=str, required=True, help="If it has a split column, only the test split is used.")
    add_label_options(parser)
    add("--out", type=str, required=True, help="A new folder for the listeners. OUT-key.csv is written beside it.")
    add("--segments", type=int, default=144, help="Shared evenly among the classes.")
    add("--seconds", type=float, default=6.0, help="The longest segment.")
    rates = Literal[8000, 16000, 32000, 48000]
    add("--sample_rate", type=rates, default=16000, help="8000 hides differences of bandwidth between the classes.")
    add("--seed", type=int, default=0, help="Of the choice of segments.")


def run(given: Namespace) -> None:
    if not 1 <= given.seconds <= 60:
        raise InputError("--seconds must lie between 1 and 60.")
    rows = Corpus(**vars(given.data)).read()
    print(build_test(rows, Path(given.out), given.segments, given.seconds, given.sample_rate, given.seed))
