import threading

import pytest
import torch

from accent_torch.ops.chunks import in_chunks, joined


@pytest.mark.parametrize("count", [0, 1, 5, 23])
def test_rows_stay_in_order_and_no_chunk_is_too_large(count):
    rows = torch.arange(count)
    parts = in_chunks(torch.add, rows, 10 * rows, size=4)
    assert torch.cat(parts).tolist() == (11 * rows).tolist()
    assert max(map(len, parts)) <= 4


def test_gradients_follow_the_caller():
    rows = torch.ones(9, requires_grad=True)
    joined(lambda part: 3 * part, rows, size=2).sum().backward()
    assert rows.grad.tolist() == [3] * 9
    with torch.no_grad():
        assert not any(in_chunks(lambda part: (3 * part).requires_grad, rows, size=2))


def test_workers_use_one_core_each_and_leave_other_threads_as_they_were():
    before, later = torch.get_num_threads(), []
    nested = in_chunks(lambda part: in_chunks(lambda _: torch.get_num_threads(), part, size=1), torch.ones(8), size=2)
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert {count for counts in nested for count in counts} == {1}
    assert [torch.get_num_threads(), *later] == [before, before]


def test_an_error_reaches_the_caller():
    with pytest.raises(IndexError):
        in_chunks(lambda part: part[7], torch.ones(8), size=2)
