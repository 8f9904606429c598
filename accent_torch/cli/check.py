"""`accent-torch check`."""

from jsonargparse import ArgumentParser, Namespace

from accent_torch.data.check import check_corpus
from accent_torch.errors import InputError
from accent_torch.extraction.progress import progress
from accent_torch.extraction.resources import Corpus, usable_cores
from accent_torch.media.survey import survey


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="The manifest.")
    parser.add_argument("--data.manifest", help="The same.")
    parser.add_argument("--data.tier", default="", help="The TextGrid tier that holds the phones.")
    parser.add_argument("--data.channel", help="For rows without a `channel` cell: 0, 1 and so on, or mix.")


def run(given: Namespace) -> int:
    if bool(given.file) == bool(given.data.manifest):
        raise InputError("Give one manifest.")
    corpus = Corpus(manifest=given.file or given.data.manifest, tier=given.data.tier, channel=given.data.channel)
    rows, fingerprints = corpus.read(), {}
    with progress("Reading", len(rows)) as advance:
        for index, fingerprint in survey(rows, usable_cores(), corpus.timeout):
            fingerprints[index] = fingerprint
            advance()
    print(report := check_corpus(rows, dict(sorted(fingerprints.items()))))
    return 1 if report.problems else 0
