"""`accent-torch paper`: `evaluate` with a paper's recipe, and with the systems that the paper sets beside it."""

import argparse
import json

from accent_torch import usage

# All five descriptors come from one pass over the video; PCA is fitted on the difference images.
_OUTPUTS = ["--model.frontend.outputs", json.dumps(["dct", "dwt", "lbp", "hog", "difference"])]
_PAPERS = {"visual": ("visual-paper", _OUTPUTS), "audio": ("phonetic-paper", [])}


def run(parser: argparse.ArgumentParser, options: list[str]) -> int:
    if not options or {"-h", "--help"} & set(options):
        print(usage.command_help("paper"))
        return 0 if options else 2
    parser.add_argument("paper", choices=_PAPERS)
    recipe, settings = _PAPERS[parser.parse_args(options[:1]).paper]

    from accent_torch.training.command_line import run_command

    rest = ["--help" if option == "--help-all" else option for option in options[1:]]
    run_command("paper", ["--config", str(usage.recipes()[recipe]), *settings, *rest])
    return 0
