"""`accent-torch listen`."""

import argparse
from pathlib import Path

from accent_torch.errors import InputError


def run(parser: argparse.ArgumentParser, options: list[str]) -> int:
    parser.epilog = "If the manifest has a split column, the segments come from its test split."
    add = parser.add_argument
    add("--data.manifest", dest="manifest", type=Path, required=True, help="with path, speaker and label columns")
    add("--out", type=Path, required=True, help="a new folder for the listeners; OUT-key.csv is written beside it")
    add("--segments", type=int, default=144, help="shared evenly among the classes (default: %(default)s)")
    add("--seconds", type=float, default=6.0, help="the longest segment (default: %(default)s)")
    add(
        "--sample_rate",
        type=int,
        choices=(8000, 16000, 32000, 48000),
        default=16000,
        help="8000 hides differences of bandwidth between the classes (default: %(default)s)",
    )
    add("--seed", "--seed_everything", type=int, default=0, help="of the choice of segments (default: %(default)s)")
    parsed = parser.parse_args(options)
    if not 1 <= parsed.seconds <= 60:
        raise InputError("--seconds must lie between 1 and 60.")

    from accent_torch.data.manifest import read_manifest
    from accent_torch.listening.build import build_test

    rows = read_manifest(parsed.manifest)
    print(build_test(rows, parsed.out, parsed.segments, parsed.seconds, parsed.sample_rate, parsed.seed))
    return 0
