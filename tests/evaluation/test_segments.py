"""The report's sums over segments, against plain loops over the same segment scores."""

import numpy as np
import pytest
import torch

from accent_torch.data.manifest import Row, read_manifest
from accent_torch.evaluation.papers import paper_protocol
from accent_torch.evaluation.segments import merged, segment_batches, tally_segments
from accent_torch.extraction.workspace import Workspace
from accent_torch.frontends import SegmentFeatures
from accent_torch.heads import PhoneLDA
from accent_torch.model.classifier import Classifier
from accent_torch.phonetics import phones


def test_curve_and_contrasts(corpus, tmp_path):
    # Labels that the accents do not follow keep the scores away from 100%.
    rows = [row._replace(label="ab"[int(row.speaker[-2:]) % 3 == 0]) for row in read_manifest(corpus)]
    classifier = Classifier(SegmentFeatures(), PhoneLDA(set_size=None))
    extracted = classifier.extract(Workspace(tmp_path), rows)
    classifier.fit(extracted.take(range(12)))
    with torch.device("meta"):  # a tensor made without naming its device would fail
        tally = merged(tally_segments(classifier, extracted.take(part)) for part in (range(12, 17), range(17, 24)))
    (batch,) = segment_batches(classifier.head, extracted.take(range(12, 24)))
    scores, labels = classifier.head.segment_scores(batch), np.array([row.label == "b" for row in rows[12:]])
    odds = np.array([(own[:, 1] - own[:, 0]).numpy() for own in scores.unbind()])  # (recording, 24)

    def recall(totals, truth):
        return [np.mean(totals[~truth] < 0), np.mean(totals[truth] > 0)]

    points = {(point.recordings, point.segments): point for point in tally.curve("ab")}
    assert list(points) == [(0, 1), (0, 5), (0, 10), (0, 15), (0, 20), (1, 24), (2, 48)]
    assert points[0, 1].recall == pytest.approx(recall(odds, labels))
    assert points[0, 10].recall == pytest.approx(recall(odds[:, :20].reshape(12, 2, 10).sum(2), labels))
    assert points[2, 48].recall == pytest.approx(recall(odds.reshape(6, 48).sum(1), labels[::2]))
    assert points[0, 1].seconds == pytest.approx(batch["time"].values.diff().mean().item())

    (contrast,) = (contrast for contrast in tally.contrasts() if contrast.phone == "IY")
    chosen = (batch["phone"].values == phones.encode("IY")).numpy()
    truth, second = labels.repeat(24)[chosen], batch["vector"].values[chosen, 1].numpy()
    assert contrast.accuracy == pytest.approx(np.mean(recall(odds.ravel()[chosen], truth)))
    a, b = second[~truth], second[truth]
    pooled = np.sqrt((len(a) * a.var() + len(b) * b.var()) / (len(a) + len(b) - 2))
    assert contrast.effects["MFCC 2"] == pytest.approx((a.mean() - b.mean()) / pooled, abs=1e-3)


def test_the_audio_protocol_follows_a_split_column():
    rows = [Row(f"{n}", "", f"s{n // 2}", "ab"[n // 2 % 2], split="train" if n < 8 else "test") for n in range(20)]
    recipe = Classifier(SegmentFeatures(), PhoneLDA())
    protocol, planned, folds, variants = paper_protocol(recipe, rows, None, 5, 0, baseline=False)
    assert (protocol, len(folds)) == ("loso", 6)
    assert sorted(index for fold in folds for index in fold.scored) == list(range(8, 20))
    for training, scored in folds:
        assert not {planned[i].speaker for i in training} & {planned[i].speaker for i in scored}
        learnt = [{planned[i].speaker for i in training if v.learns_from(planned[i])} for v in variants[:3]]
        assert list(map(len, learnt)) == [4, 5, 9]
