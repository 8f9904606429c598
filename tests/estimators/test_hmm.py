import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.mixture import GaussianMixture

from accent_torch.estimators import hmm
from accent_torch.estimators.mixtures import Mixtures

SOUNDS = 1.5 * torch.randn(9, 12, generator=torch.Generator().manual_seed(1))  # eight units, then the pause
PAUSE = -1


def say(words, device="cpu"):
    """Frames of the words, and the unit of each frame. A number in place of a word is a pause of that many frames."""
    stays = [pair for word in words for pair in ([(PAUSE, word)] if isinstance(word, int) else [(u, 0) for u in word])]
    units = torch.cat([torch.full((length or int(torch.randint(5, 12, ())),), unit) for unit, length in stays])
    return (SOUNDS[units] + torch.randn(len(units), 12)).to(device), units.to(device)


def text(count):
    return [torch.randperm(8)[:4].tolist() for _ in range(count)]


def utterance(spoken, written, device="cpu"):
    frames, units = say(spoken, device)
    return hmm.Utterance(frames, units == PAUSE, [word and [word] for word in written]), units


def units_of(path):
    return (path.columns // 3).where(path.columns < 24, PAUSE)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    corpus = [utterance([9, *words, 9], words)[0] for words in map(text, [3] * 20 + [40])]
    model, families = hmm.UnitHMM(), torch.zeros(8, dtype=torch.long)
    nothing_known = torch.zeros(9, 12)
    with torch.device("meta"):  # a tensor made without naming its device would fail here, as on a GPU
        return model.flat_start(corpus, families, nothing_known)


def test_state_posteriors_match_scikit_learn():
    frames, states = say(text(40))
    ours = Mixtures().fit(frames, states, torch.zeros(8), components=2)
    theirs = GaussianMixture(16, covariance_type="diag").fit(frames)
    theirs.means_, theirs.weights_ = ours.means.flatten(0, 1).numpy(), ours.weights.flatten().numpy() / 8
    theirs.precisions_cholesky_ = np.tile(ours.precision.sqrt().numpy(), (16, 1))
    expected = theirs.predict_proba(frames).reshape(-1, 8, 2).sum(2)
    np.testing.assert_allclose(softmax(ours(frames).numpy(), 1), expected, atol=1e-3)
    np.testing.assert_allclose(ours.precision, 1, atol=0.25)


def test_a_flat_start_learns_the_units_and_batched_equals_one_at_a_time(model, device):
    cases = [utterance([30, *words[:2], 300, *words[2:], 900], words, device) for words in map(text, (3, 9, 5))]
    paths = model.to(device).align([case for case, _ in cases])
    for (case, truth), path in zip(cases, paths, strict=True):
        truth = truth.cpu()
        assert (units_of(path) == truth)[truth >= 0].float().mean() > 0.9
        assert (units_of(path) >= 0)[truth < 0].sum() < 5  # no phone stretches into a long pause
        assert model.align([case])[0].columns.tolist() == path.columns.tolist()
    model.cpu()


def test_the_spoken_variant_is_chosen(model):
    case, _ = utterance([[0, 1, 2], [5, 4]], [])
    (path,) = model.align([case._replace(words=[[[0, 7, 2], [0, 1, 2]], [[5, 4], [5, 6, 3]]])])
    assert units_of(path)[path.opens].tolist() == [0, 1, 2, 5, 4]


@pytest.mark.parametrize("trouble", ["repeat", "skip", "restart", "unknown", "long skip"])
def test_disfluencies_do_not_derail_the_rest(model, trouble):
    words = text(30)
    spoken, written = {
        "repeat": (words[:8] + words[5:], words),
        "skip": (words[:5] + words[7:], words),
        "long skip": (words[:5] + words[15:], words),
        "restart": ([*words[:5], words[5][:2], 20, *words[5:]], words),
        "unknown": (words, [*words[:5], [], *words[6:]]),
    }[trouble]
    case, truth = utterance(spoken, written)
    (path,) = model.align([case])
    assert (units_of(path) == truth).float().mean() > 0.88
    assert path.words[path.opens_word & (path.words >= 0)].tolist()[-14:] == list(range(16, 30))
    if trouble == "unknown":
        assert set(path.columns[path.words == 5].tolist()) == {25}


def test_a_long_recording_in_windows_equals_one_search(model, monkeypatch):
    words = text(110)
    case, _ = utterance([*words[:50], 700, *words[50:]], words)
    (whole,) = model.align([case])
    for name, value in {"_WINDOW": 600, "_WINDOW_WORDS": 30, "_LOOKAHEAD": 100}.items():
        monkeypatch.setattr(hmm, name, value)
    (windowed,) = model.align([case])
    assert (windowed.words == whole.words).float().mean() > 0.999
    assert (windowed.columns == whole.columns).float().mean() > 0.99
