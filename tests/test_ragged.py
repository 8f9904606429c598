import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from accent_torch.ops.groups import Blocks, group_means
from accent_torch.ops.sequences import histograms, stack_neighbours, subtract_mean, windows
from accent_torch.ragged import Ragged

LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=6)


@given(LENGTHS)
def test_reductions_equal_one_sequence_at_a_time(lengths):
    parts = [torch.randn(length, 3) for length in lengths]
    ragged = Ragged.from_list(parts)
    torch.testing.assert_close(ragged.sum(), torch.stack([part.sum(0) for part in parts]))
    torch.testing.assert_close(ragged.cumsum().values, torch.cat([part.cumsum(0) for part in parts]))
    torch.testing.assert_close(subtract_mean(ragged).values, torch.cat([part - part.mean(0) for part in parts]))
    torch.testing.assert_close(ragged.padded(), torch.nn.utils.rnn.pad_sequence(parts, batch_first=True))


def test_stacking_repeats_the_ends_and_stays_in_its_utterance():
    frames = Ragged.from_list([torch.tensor([[1], [2]]), torch.tensor([[7]])])
    assert stack_neighbours(frames, 2).values.tolist() == [[1, 1, 1, 2, 2], [1, 1, 2, 2, 2], [7, 7, 7, 7, 7]]


def test_histograms_are_frequencies():
    words = Ragged.from_list([torch.tensor([0, 2, 2, 2]), torch.tensor([1])])
    assert histograms(words, 3).tolist() == [[0.25, 0, 0.75], [0, 1, 0]]


@given(LENGTHS, st.integers(1, 4))
def test_windows_are_centred_and_padded_with_zeros(lengths, hop):
    parts = [torch.randn(length) for length in lengths]
    for part, frames in zip(parts, windows(Ragged.from_list(parts), 4, hop).unbind(), strict=True):
        np.testing.assert_array_equal(frames, np.lib.stride_tricks.sliding_window_view(np.pad(part, 2), 4)[::hop])


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_grouped_products_equal_a_loop(groups):
    groups = torch.tensor(groups)
    rows, matrices, blocks = torch.randn(len(groups), 3), torch.randn(4, 3, 2), Blocks(groups, 4, size=4)
    torch.testing.assert_close(blocks.multiply(rows, matrices), (rows[:, None] @ matrices[groups])[:, 0])
    torch.testing.assert_close(
        blocks.scatter(rows), torch.stack([rows[groups == g].T @ rows[groups == g] for g in range(4)])
    )
    torch.testing.assert_close(group_means(rows, groups), torch.stack([rows[groups == g].mean(0) for g in groups]))


def test_group_means_pass_over_nan():
    rows, nan = torch.tensor([[1, torch.nan], [5, torch.nan], [3, 4]]), torch.nan
    expected = torch.tensor([[2, 4], [5, nan], [2, 4]])
    torch.testing.assert_close(group_means(rows, torch.tensor([7, 2, 7])), expected, equal_nan=True)
