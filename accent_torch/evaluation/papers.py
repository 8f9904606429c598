"""The systems that each paper compares, and the figures that it published for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accent_torch.data.manifest import Row
from accent_torch.data.splits import CrossValidation, Fold, Protocol, deal, in_splits, plan
from accent_torch.errors import InputError
from accent_torch.frontends import SpeechFrames
from accent_torch.heads import Head, PhoneRecognisers
from accent_torch.model.base import Model
from accent_torch.model.classifier import Classifier

# Table 2 of Georgakis, Petridis and Pantic, on MOBIO: words, then the F1 of native and of non-native speech, mean F1,
# UAR and accuracy in percent.
MOBIO = {
    "pca": (16, 72.1, 77.3, 74.7, 74.7, 75.0),
    "dct": (16, 78.1, 80.6, 79.3, 79.3, 79.4),
    "dwt": (16, 72.7, 74.3, 73.5, 73.6, 73.5),
    "lbp": (64, 67.7, 67.7, 67.7, 67.9, 67.7),
    "hog": (16, 60.0, 57.6, 58.8, 59.2, 58.8),
}
# Table 1 and section 5.1 of Kumpf and King, on ANDOSL: system, training speakers, segmentation, then the percentage
# right for Australian English, Lebanese Arabic and South Vietnamese, and their average.
ANDOSL = [
    ("LDA without F0", 22, "manual", 91.5, 64.5, 77.6, 77.9),
    ("LDA without F0", 49, "automatic", 89.3, 71.4, 73.9, 78.2),
    ("LDA without F0", 62, "automatic", 91.7, 69.8, 83.9, 81.8),
    ("HMM baseline", 62, "automatic", None, None, None, 79.2),
]
_SET_SIZES = (0.9, 0.95, 1.0, None)


class Variant(NamedTuple):
    """A system that is fitted and scored in every fold, beside the recipe's own."""

    name: str
    classifier: Classifier
    learns_from: Callable[[Row], bool] = lambda row: True
    sizing: bool = False  # it differs from the recipe only in the size of its feature sets


class _Uncalibrated(Classifier):
    """Only a variant's decisions are reported, and calibrating it would take five more fits."""

    def calibrate(self, *_: Any, **__: Any) -> None:
        pass


def _changed(classifier: Classifier, **settings: Any) -> Classifier:
    head = Head.from_description(classifier.head.describe() | settings)
    return _Uncalibrated(classifier.frontend, head, classifier.aligner)


def paper_protocol(
    model: Model, rows: Sequence[Row], protocol: Protocol | None, folds: int, seed: int, baseline: bool
) -> tuple[Protocol, list[Row], Sequence[Fold], list[Variant]]:
    """The protocol, rows, folds and variants of the paper whose method the recipe is."""
    recipe, *others = model.streams
    paper = "" if others else recipe.head.paper
    if paper == "visual":
        variants = [Variant(name.upper(), _changed(recipe, descriptor=name)) for name in MOBIO]
        return protocol or "holdout", *plan(rows, protocol or "holdout", folds, seed), variants
    if paper != "audio":
        raise InputError("A paper's protocol needs that paper's head: VisualWords or PhoneLDA. Leave out --config.")

    protocol = protocol or "loso"
    scored = in_splits(rows, "test")
    tested = {rows[index].speaker for index in scored}
    if protocol != "holdout" and len(scored) < len(rows):
        # As in the paper: only the test speakers are left out in turn, and the others always train.
        _, among = plan([rows[index] for index in scored], protocol, folds, seed)
        hands = {scored[index]: hand for hand, fold in enumerate(among) for index in fold.scored}
        planned: tuple[list[Row], Sequence[Fold]] = (
            [row._replace(split="") for row in rows],
            CrossValidation([hands.get(index, -1) for index in range(len(rows))]),
        )
        subsets = [{row.speaker for row in rows if row.split == "train"}, tested]
    else:
        # The paper's smaller systems had 22 and 49 of 62 speakers: about two and five sixths.
        planned, sixths = plan(rows, protocol, folds, seed), deal(rows, 6, seed)
        subsets = [{row.speaker for row, sixth in zip(rows, sixths, strict=True) if sixth < n} for n in (2, 5)]

    def among_speakers(speakers: set[str]) -> Callable[[Row], bool]:
        return lambda row: row.speaker in speakers

    variants = [Variant("LDA without F0", _changed(recipe, f0=False), among_speakers(s)) for s in subsets if s]
    variants += [
        Variant("LDA without F0", _changed(recipe, f0=False)),
        Variant("LDA with F0", _changed(recipe, f0=True)),
    ]
    if baseline:
        variants.append(Variant("HMM baseline", _Uncalibrated(SpeechFrames(), PhoneRecognisers(), recipe.aligner)))
    for size in _SET_SIZES:
        variants.append(Variant("all" if size is None else f"{size:.0%}", _changed(recipe, set_size=size), sizing=True))
    return protocol, *planned, variants
