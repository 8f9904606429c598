"""Class priors. A model's own probabilities assume that every class is equally common."""

import math
from collections.abc import Iterable, Mapping, Sequence

from accent_torch.errors import InputError
from accent_torch.model.predictions import Prediction

Priors = Mapping[str, float]


def class_priors(priors: Priors, classes: Sequence[str]) -> dict[str, float]:
    """From a share or a count for each class, to shares that add up to 1."""
    try:
        weights = {str(label): float(weight) for label, weight in priors.items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(f'--priors takes a number for each class, as in {{"{classes[0]}": 0.7, ...}}.') from None
    if odd := weights.keys() ^ set(classes):
        cause = "lacks the class" if min(odd) in classes else "names an unknown class,"
        raise InputError(f'--priors {cause} "{min(odd)}". Give a number for each of: {", ".join(classes)}.')
    if not (0 < (total := sum(weights.values())) < math.inf and min(weights.values()) >= 0):
        raise InputError("--priors takes shares or counts: finite, not negative, and not all 0.")
    return {label: weights[label] / total for label in classes}


def with_priors(predictions: Iterable[Prediction], priors: Priors) -> list[Prediction]:
    """Bayes' rule, with what `class_priors` gave. To pool a speaker's recordings, apply it once, afterwards."""

    def posterior(probabilities: Priors) -> dict[str, float]:
        # The floor is for a probability that has underflowed, where a prior of 0 rules out all the others.
        joint = {label: max(probability, 1e-300) * priors[label] for label, probability in probabilities.items()}
        total = sum(joint.values())
        return {label: weight / total for label, weight in joint.items()}

    return [prediction._replace(probabilities=posterior(prediction.probabilities)) for prediction in predictions]
