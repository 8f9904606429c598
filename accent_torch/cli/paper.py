"""`accent-torch paper`: `evaluate` with a paper's recipe, and with the systems that the paper sets beside it."""

from functools import partial

from jsonargparse import ArgumentParser, Namespace

from accent_torch.cli import evaluate
from accent_torch.cli.job import Job
from accent_torch.evaluation.papers import paper_protocol

_SETTINGS = {
    # All five descriptors come from one pass over the video; PCA is fitted on the difference images.
    "visual": ["--config", "visual-paper", "--model.frontend.outputs", "[dct,dwt,lbp,hog,difference]"],
    "audio": ["--config", "phonetic-paper"],
}


def expand(options: list[str]) -> list[str]:
    return [options[0], *_SETTINGS.get(options[0], []), *options[1:]] if options else []


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("paper", choices=list(_SETTINGS), help="It comes before the options.")
    parser.add_argument("--baseline", type=bool, default=True, help="Include the audio paper's HMM, which is slow.")
    evaluate.add_options(parser, "the paper's: holdout for the visual one, and loso for the audio one")


def run(given: Namespace, job: Job) -> None:
    job.refuse("--baseline", given.paper == "audio", "only the audio paper has one")
    evaluate.run(given, job, partial(paper_protocol, baseline=given.baseline))
