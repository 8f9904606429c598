"""`accent-torch check`."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from accent_torch.data.check import check_corpus
from accent_torch.errors import Failure, InputError
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus, usable_cores
from accent_torch.media.survey import survey


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="The manifest.")
    parser.add_argument("--data.manifest", help="The same.")
    parser.add_argument("--data.tier", default="", help="The TextGrid tier that holds the phones.")
    parser.add_argument("--data.channel", help="For rows without a `channel` cell: 0, 1 and so on, or mix.")
    add_label_options(parser)


def add_label_options(parser: ArgumentParser) -> None:
    parser.add_argument("--data.columns", type=dict[str, str | None] | None, help="The corpus's own column names.")
    parser.add_argument("--data.labels", type=dict[Any, Any] | str | None, help="Maps the corpus's labels to classes.")
    parser.add_argument("--data.min_speakers", type=int, default=0, help="Leaves out classes with fewer speakers.")


def run(given: Namespace) -> int:
    if bool(given.file) == bool(given.data.manifest):
        raise InputError("Give one manifest.")
    corpus = Corpus(**{**vars(given.data), "manifest": given.file or given.data.manifest})
    rows, fingerprints = corpus.read(), {}
    with progress("Reading", len(rows)) as advance:
        for index, fingerprint in survey(rows, usable_cores(), corpus.timeout):
            fingerprints[index] = fingerprint
            advance.failed = (advance.failed or 0) + isinstance(fingerprint, Failure)
            advance()
    print(report := check_corpus(rows, dict(sorted(fingerprints.items()))))
    return 1 if report.problems else 0
