"""`accent-torch manifest`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from accent_torch.data.corpora import LAYOUTS, write_manifest


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "kinds:\n" + "\n".join(f"  {name:14}{read.__doc__}" for name, read in LAYOUTS.items())
    add = parser.add_argument
    add("kind", choices=list(LAYOUTS))
    add("source", help="The corpus's folder or, for common-voice, one of its TSV files.")
    add("--out", required=True, help="The manifest to write. It must not exist.")
    add("--labels", help='A table with "label" and either "speaker" or "accent" columns.')
    add("--speaker", metavar="REGEX", help="Finds the speaker in a file's path: its first group, if it has any.")


def run(given: Namespace) -> None:
    labels = given.labels and Path(given.labels)
    print(write_manifest(given.kind, Path(given.source), Path(given.out), labels, given.speaker))
