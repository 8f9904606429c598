from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.mixture import GaussianMixture

from accent_torch.alignment.decoys import Decoys
from accent_torch.estimators import hmm
from accent_torch.estimators.mixtures import Mixtures
from accent_torch.ops.trellis import chain_scores
from accent_torch.ragged import Ragged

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


def test_chain_scores_equal_the_best_of_all_paths(device):
    chains = torch.tensor([[0, 1, 2, 0, 3, 0], [0, 3, 0, -1, -1, -1], [0, 2, 1, 3, 1, 0]])
    emissions = [torch.randn(frames, 4) for frames in (6, 3, 5, 1)]

    def best(chain, scores):
        paths = (np.cumsum(steps) for steps in product(range(3), repeat=len(scores)))
        needed = set(np.flatnonzero(chain))
        whole = (path for path in paths if path[-1] < len(chain) and needed <= set(path))
        return max((float(scores[range(len(path)), chain[path]].sum()) for path in whole), default=-np.inf)

    expected = [[best(chain[chain >= 0], scores) for chain in chains.numpy()] for scores in emissions]
    found = chain_scores(chains.expand(4, -1, -1).to(device), Ragged.from_list([e.to(device) for e in emissions]), 0)
    torch.testing.assert_close(found.cpu(), torch.tensor(expected, dtype=torch.float32))


def test_decoys_tell_right_from_wrong_words_in_speech_that_the_model_fits_badly(model):
    decoys, accent = Decoys(text(50), 8), 0.8 * torch.randn(9, 12)
    right = []
    for words in map(text, [3, 4, 5, 9] * 5):
        case, units = utterance([20, *words, 20], words)
        right.append(case._replace(frames=case.frames + accent[units]))
    wrong = [case._replace(words=[[word] for word in text(len(case.words))]) for case in right]
    spoken = [len(case.frames) - 40 for case in right]
    leads = decoys.leads(model, right + wrong, 2 * spoken)
    assert min(leads[:20]) > 2.6 > np.quantile(leads[20:], 0.9)
    long = utterance(words := text(50), words)[0]
    cases = [long, long._replace(words=[[word] for word in text(50)]), right[0]]
    assert decoys.unbeaten(model, dict(enumerate(zip(cases, model.align(cases), strict=True)))) == [1]
    assert decoys.leads(model, right[:1], spoken) == pytest.approx(leads[:1], rel=1e-3)
