"""One phone's scores from scikit-learn. Worker processes import this, so it leaves torch alone."""

from collections.abc import Iterator

import numpy as np
import scipy.special
import sklearn
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis


def eliminate(vectors: np.ndarray, labels: np.ndarray) -> Iterator[tuple[list[int], LinearDiscriminantAnalysis]]:
    """Ever fewer features with their model, as in `RFE`, by the package's measure of a feature's worth."""
    kept = list(range(vectors.shape[-1]))
    rows, labels = vectors.reshape(-1, len(kept)).astype(float), labels.repeat(vectors.shape[1])
    while kept:
        yield kept, (lda := LinearDiscriminantAnalysis("lsqr").fit(rows[:, kept], labels))
        lost = lda.priors_ @ np.square(lda.coef_ - lda.priors_ @ lda.coef_) / np.linalg.inv(lda.covariance_).diagonal()
        del kept[lost.argmin()]


def equal_priors(lda: LinearDiscriminantAnalysis, vectors: np.ndarray) -> np.ndarray:
    return vectors @ lda.coef_.T + lda.intercept_ - np.log(lda.priors_)


def phone_scores(vectors: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(speaker, token, feature) -> (scored speaker, token, class). The classes are equally large."""
    (training, scored), labels = np.split(vectors, [len(folds)]), labels[: len(folds)]
    hits = np.zeros(vectors.shape[-1], int)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for held in (folds == fold for fold in np.unique(folds)):
            for kept, lda in eliminate(training[~held], labels[~held]):
                said = equal_priors(lda, training[held][..., kept]).argmax(-1)
                hits[len(kept) - 1] += (said == labels[held, None]).sum()
        kept, lda = next(pair for pair in eliminate(training, labels) if len(pair[0]) == hits.argmax() + 1)
    return scipy.special.log_softmax(equal_priors(lda, scored[..., kept]), -1)
