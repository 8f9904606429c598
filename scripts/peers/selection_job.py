"""One speaker's scores from scikit-learn. Worker processes import this, so it leaves torch alone."""

import numpy as np
import scipy.special
import sklearn
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import RFE


def separation_lost(lda: LinearDiscriminantAnalysis) -> np.ndarray:
    """The package's measure of a feature's worth."""
    return lda.priors_ @ np.square(lda.coef_ - lda.priors_ @ lda.coef_) / np.linalg.inv(lda.covariance_).diagonal()


def held_out_scores(arrays: list[np.ndarray], kept: int, speaker: int) -> np.ndarray:
    vectors, labels, speakers, phones = arrays
    scores = np.zeros((len(vectors), 3))
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for phone in np.unique(phones):
            training, held = (phones == phone) & (speakers != speaker), (phones == phone) & (speakers == speaker)
            model = RFE(
                LinearDiscriminantAnalysis("lsqr"), n_features_to_select=kept, importance_getter=separation_lost
            )
            model.fit(vectors[training].astype(float), labels[training])
            scores[held] = model.decision_function(vectors[held]) - np.log(model.estimator_.priors_)
    return scipy.special.log_softmax(scores[speakers == speaker], 1)
