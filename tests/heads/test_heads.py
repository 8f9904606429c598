import pytest
import torch

from accent_torch.heads import DeepPhoneLDA, PhoneLDA, PooledLDA, SoftWords, Targets, VisualWords
from accent_torch.phonetics import phones
from accent_torch.ragged import Ragged

LABELS = torch.arange(30) % 3
TARGETS = Targets(LABELS, torch.arange(30) % 5, torch.ones(30, dtype=torch.bool), 3)


def speech(labels, symbols=("AA", "IY", "S") * 8):
    """Only the second feature of AA, and the fourth of IY, depend on the class."""
    vectors = torch.randn(len(labels), len(symbols), 67) * (torch.arange(67) < 16)
    for symbol, feature in (("AA", 1), ("IY", 3)):
        vectors[:, [s == symbol for s in symbols], feature] += 3.0 * labels[:, None]
    vectors[:, [s == "S" for s in symbols], 14:16] = torch.nan
    codes = torch.tensor([phones.encode(symbol) for symbol in symbols])
    return {"vector": Ragged.from_list(list(vectors)), "phone": Ragged.from_list([codes] * len(labels))}


def lips(labels):
    return {
        "dct": Ragged.from_list([torch.randn(20, 32) * (1 + 4 * (torch.arange(32) % 3 == label)) for label in labels])
    }


def shapes(labels):
    """Only the order of the lips' movement depends on the class."""
    bumps = 4 * (torch.arange(21) // 7 == labels[:, None])[..., None] * (torch.arange(32) < 8)
    return {
        name: Ragged.from_list(list(torch.randn(len(labels), 21, 32) + bumps * (name == "lips")))
        for name in ("dct", "lips")
    }


def encoded(labels):
    """Only the second layer tells the classes apart."""
    batch = speech(labels)
    useful = batch["vector"].with_values(batch["vector"].values[:, :14].half())
    layers = {"1": useful.with_values(torch.randn_like(useful.values)), "2": useful}
    stretches = useful.with_values(torch.tensor([0.0, 2]).double().expand(len(useful.values), 2))
    return {f"{span}:{n}": rows for span in ("segments", "stretches") for n, rows in layers.items()} | {
        "phone": batch["phone"],
        "stretch": stretches,
    }


def part(batch, items):
    return {name: Ragged.from_list(rows.unbind()[items]) for name, rows in batch.items()}


HEADS = [
    (lambda: PhoneLDA(), speech),
    (lambda: PhoneLDA(None, normalise=True, shrinkage=0.1, pooling=0.8), speech),
    (lambda: VisualWords(sizes=[16, 32], radius=0), lips),
    (lambda: PhoneLDA(None, True, 0.03, 0.8, standardise=True, rhythm=True, saturation=1.5, contexts=False), speech),
    (lambda: SoftWords(["dct", "lips"], words=8), shapes),
    (lambda: DeepPhoneLDA([1, 2]), encoded),
    (lambda: PooledLDA([1, 2]), encoded),
]


@pytest.mark.parametrize(("make", "data"), HEADS)
def test_heads_learn_and_do_not_depend_on_batching(make, data, device):
    training, new = ({name: rows.to(device) for name, rows in data(LABELS).items()} for _ in range(2))
    targets = Targets(*(column.to(device) for column in TARGETS[:3]), 3)
    whole, streamed = make().to(device), make().to(device)
    whole.fit([training], targets)
    streamed.fit([part(training, slice(7)), part(training, slice(7, None))], targets)
    assert (whole(new).argmax(1).cpu() == LABELS).float().mean() > 0.85
    alone = torch.cat([streamed(part(new, slice(item, item + 1))) for item in range(30)])
    torch.testing.assert_close(alone, whole(new), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "data"), [HEADS[1], (lambda: VisualWords(sizes=[16], costs=[1.0], widths=[1.0]), lips)]
)
def test_a_validation_split_is_not_learnt_from(make, data):
    training, final, scores = data(LABELS), torch.arange(30) < 21, []
    for _ in range(2):
        (head := make()).fit([part(training, slice(21)), data(LABELS[21:])], Targets(LABELS, -final.long(), final, 3))
        scores.append(head(training))
    torch.testing.assert_close(*scores)


def test_each_phone_selects_its_own_features():
    (head := PhoneLDA(set_size=0.9)).fit([speech(LABELS)], TARGETS)
    chosen = dict(zip(map(phones.decode, head.inventory.tolist()), head.selected, strict=False))
    assert chosen["AA"].nonzero().tolist() == [[1]]
    assert chosen["IY"].nonzero().tolist() == [[3]]


def test_the_running_score_ends_in_the_total():
    (head := PhoneLDA()).fit([batch := speech(LABELS)], TARGETS)
    running = head.running_scores(batch).unbind()
    torch.testing.assert_close(torch.stack([scores[-1] for scores in running]), head(batch))
    torch.testing.assert_close(running[3][0].exp().sum(), torch.tensor(1.0).double())


def test_unseen_phones_fall_back_or_cast_no_vote_and_other_phone_sets_are_refused():
    (head := PhoneLDA(None)).fit([speech(LABELS)], TARGETS)
    vowel, nasal = head.segment_scores(speech(LABELS[:1], ["UW", "M"])).values
    assert vowel.std() > 0
    assert not nasal.any()
    assert head.refusals(speech(LABELS[:1], ["M"]))[0].reason == "no phones that the model knows"
    assert head.refusals(speech(LABELS[:1], ["ɑ", "s"]))[0].reason == "other phone set"


def test_normalising_removes_a_recordings_channel():
    (head := PhoneLDA(None, normalise=True)).fit([batch := speech(LABELS)], TARGETS)
    channel = torch.randn(30, 67)[batch["vector"].owners] * (torch.arange(67) < 15)
    coloured = batch | {"vector": batch["vector"].with_values(batch["vector"].values + channel)}
    torch.testing.assert_close(head(coloured), head(batch), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("make", "data"), HEADS)
def test_an_understudy_has_not_learnt_the_labels_of_its_fold(make, data):
    """Labels unrelated to the features can only be got right by having learnt them."""
    labels, hits = torch.arange(90) % 3, 0
    batch, targets = data(labels[torch.randperm(90)]), Targets(labels, torch.arange(90) % 5, labels >= 0, 3)
    (head := make()).fit([batch], targets)
    for fold in range(5):
        hits += (head.without_fold(fold, [batch], targets)(batch).argmax(1) == labels)[fold::5].sum()
    assert hits < 45
    assert (head(batch).argmax(1) == labels).sum() > hits


@pytest.mark.parametrize("make", [DeepPhoneLDA, PooledLDA])
def test_the_useful_layer_is_chosen_and_only_it_is_read(make):
    assert (head := make([1, 2])).fit([encoded(LABELS)], TARGETS)["layer"] == 2
    assert [column.partition(":")[2] for column in head.columns] == ["2", ""]


def test_soft_words_keep_time_order_and_drop_a_useless_descriptor():
    kept = SoftWords(["dct", "lips"], words=8).fit([shapes(LABELS)], TARGETS)["kept"]
    assert {"time order", "lips"} <= set(kept)
    assert "dct" not in kept


def test_with_saturation_a_repeated_phone_counts_for_less():
    (head := PhoneLDA(None, saturation=1.0)).fit([speech(LABELS)], TARGETS)
    batch = speech(LABELS[:1], ["AA", "AA", "AA", "IY"])
    weighted, head.saturation = head.segment_scores(batch).values, None
    expected = torch.tensor([0.8, 0.8, 0.8, 1.6]).double()  # 1/4 and 1/2, scaled to a mean of 1
    torch.testing.assert_close(weighted, head.segment_scores(batch).values * expected[:, None])
