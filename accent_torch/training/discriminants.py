"""The heads that score the training crops. Each is solved on the frozen encoder's features of other speakers."""

from copy import deepcopy

import torch
from jaxtyping import Float
from torch import Tensor

from accent_torch.data.splits import deal
from accent_torch.errors import InputError
from accent_torch.extraction.workspace import Extracted
from accent_torch.heads import FramePhoneLDA
from accent_torch.model.classifier import Classifier
from accent_torch.model.out_of_fold import HeldBack

TOO_FEW = "Too few speakers to train the encoder. Add some, or give --config phonetic-deep."
_FOLDS = 4
_CROP_PHONES = 30


@torch.no_grad()
def out_of_fold_discriminants(
    classifier: Classifier, corpus: Extracted, validation: int, seed: int
) -> tuple[Float[Tensor, "fold phone dim+1 class"], dict[int, int]]:
    """Each fold's weights with the bias last, scaled to a crop's logits; and the fold of each training row."""
    head, training = deepcopy(classifier.head), classifier.targets(corpus, seed).without(validation)
    assert isinstance(head, FramePhoneLDA)
    usable = corpus.keys()
    rows = [row for row, final in zip(usable, training.final.tolist(), strict=True) if final]
    folds = dict(zip(rows, deal(corpus.take(rows).rows, _FOLDS, seed), strict=True))
    training = training._replace(folds=training.folds.new_tensor([folds.get(row, -1) for row in usable]))
    if training.spare_folds() != list(range(max(folds.values()) + 1)):
        raise InputError(TOO_FEW)
    held = HeldBack(head, corpus, training, seed)
    head.solve(*(lesson := held.lesson(held.training)), seed)
    found = [head.linear_maps(lesson[1].without(fold)) for fold in training.spare_folds()]
    scale, half, _ = classifier.calibration.curve.tolist()
    return torch.stack(found) * (scale * _CROP_PHONES / (_CROP_PHONES + half)), folds
