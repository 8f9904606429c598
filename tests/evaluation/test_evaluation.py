from collections import Counter

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from accent_torch.data.manifest import Row
from accent_torch.data.splits import plan, tuning_folds
from accent_torch.errors import Failure
from accent_torch.evaluation.metrics import measure
from accent_torch.model.predictions import Prediction


@given(
    st.lists(st.tuples(st.integers(0, 11), st.sampled_from("abc")), max_size=40),
    st.sampled_from(["holdout", "kfold", "loso"]),
)
def test_no_speaker_is_on_two_sides(extra, protocol):
    rows = [Row("", "", f"s{speaker}", label) for speaker, label in [*enumerate("abab"), *extra]]
    rows, folds = plan(rows, protocol, 3, seed=1)
    for training, scored in folds:
        assert not {rows[i].speaker for i in training} & {rows[i].speaker for i in scored}
        assert sorted([*training, *scored]) == list(range(len(rows)))
        learning = [rows[i] for i in training]
        held_back = set(zip((row.speaker for row in learning), tuning_folds(learning, 0), strict=True))
        assert len(held_back) == len({row.speaker for row in learning})
    if protocol != "holdout":
        assert sorted(index for fold in folds for index in fold.scored) == list(range(len(rows)))
    assert len(folds) == {"holdout": 1, "kfold": 3, "loso": len({row.speaker for row in rows})}[protocol]


def test_holdout_is_balanced_by_class_and_gender():
    rows = [Row("", "", f"{label}{gender}{n}", label, gender) for label in "ab" for gender in "fm" for n in range(8)]
    counts = Counter((row.split, row.label, row.gender) for row in plan(rows, "holdout", 5, 0)[0])
    assert {(split, count) for (split, _, _), count in counts.items()} == {("train", 4), ("validation", 2), ("test", 2)}


@pytest.mark.filterwarnings("ignore:y_pred contains", "ignore:A single label")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc")), min_size=1))
def test_metrics_match_scikit_learn(pairs):
    predictions = [Prediction(Row("", "", label=label), {predicted: 1.0}) for label, predicted in pairs]
    truth, predicted = zip(*pairs, strict=True)
    metrics = measure([*predictions, Prediction(Row("", "", label=truth[0]), {}, Failure("why"))], "abc")
    assert metrics["uar"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(truth, predicted))
    assert metrics["accuracy"] == pytest.approx(sklearn.metrics.accuracy_score(truth, predicted))
    assert metrics["mean_f1"] == pytest.approx(
        sklearn.metrics.f1_score(truth, predicted, labels=sorted(set(truth)), average="macro")
    )
    assert metrics["confusion"] == sklearn.metrics.confusion_matrix(truth, predicted, labels=list("abc")).tolist()
    assert (metrics["scored"], metrics["failed"]) == (len(pairs), 1)


def test_calibration_error_on_paper():
    tops = [("a", 0.95), ("b", 0.95), ("a", 1.0), ("a", 0.6), ("b", 0.55)]
    predictions = [Prediction(Row("", "", label=label), {"a": top, "b": 1 - top}) for label, top in tops]
    # The top bin claims 2.9 right decisions and has 2. The bin up to 0.6 claims 1.15 and has 1.
    assert measure(predictions, "ab")["ece"] == pytest.approx((0.9 + 0.15) / 5)
    assert measure([Prediction(Row("", "", label="a"), {}, Failure("why"))], "ab")["ece"] is None


def test_intervals_resample_speakers_as_scipy_does():
    random = np.random.default_rng(0)
    skill = random.beta(2, 1, (2, 30))  # by class and speaker; ten recordings of one speaker go together
    right = random.random((2, 30, 10)) < skill[..., None]
    predictions = [
        Prediction(Row("", "", f"{label}{speaker}", "ab"[label]), {"ab"[label if hit else 1 - label]: 1.0})
        for (label, speaker, _), hit in np.ndenumerate(right)
    ]
    expected = scipy.stats.bootstrap(
        tuple(right.mean(2)), lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2, method="percentile", rng=0
    ).confidence_interval
    assert measure(predictions, "ab")["intervals"]["uar"] == pytest.approx(list(expected), abs=0.01)
    assert measure(predictions[:10] + predictions[-10:], "ab")["intervals"]["uar"] == [None, None]
