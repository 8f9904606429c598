import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from accent_torch.cli.process import thread_for_each_core
from accent_torch.ops.chunks import in_chunks, joined
from accent_torch.ops.memory import budget, limited_to, within_memory


@pytest.fixture(autouse=True)
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[nullcontext, thread_for_each_core])
def threads(request):
    with request.param():
        yield


@pytest.mark.parametrize("count", [0, 1, 5, 23])
def test_rows_stay_in_order_and_no_chunk_is_too_large(count, threads):
    rows = torch.arange(count)
    with limited_to(8):
        parts = in_chunks(torch.add, rows, 10 * rows, size=9, row_bytes=1 << 20)
    assert torch.cat(parts).tolist() == (11 * rows).tolist()
    assert max(map(len, parts)) <= 4


def test_gradients_follow_the_caller(threads):
    rows = torch.ones(9, requires_grad=True)
    joined(lambda part: 3 * part, rows, size=2, row_bytes=1).sum().backward()
    assert rows.grad.tolist() == [3] * 9
    with torch.no_grad():
        assert not any(in_chunks(lambda part: (3 * part).requires_grad, rows, size=2, row_bytes=1))


def test_an_op_starts_no_thread():
    assert set(in_chunks(lambda _: threading.current_thread(), torch.ones(99), size=2, row_bytes=1)) == {
        threading.current_thread()
    }


def test_lent_threads_use_one_core_each_and_leave_other_threads_as_they_were():
    before, later, chunks = torch.get_num_threads(), [], partial(in_chunks, size=1, row_bytes=1)
    with thread_for_each_core():
        nested = chunks(lambda part: chunks(lambda _: torch.get_num_threads(), part), torch.ones(8))
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert {count for counts in nested for count in counts} == {1}
    assert [torch.get_num_threads(), *later] == [before, before]


def test_an_error_reaches_the_caller(threads):
    with pytest.raises(IndexError):
        in_chunks(lambda part: part[7], torch.ones(8), size=2, row_bytes=1)


def test_work_that_runs_out_of_memory_starts_again_with_less():
    tried = []

    @within_memory
    def work(room):
        tried.append(budget(torch.device("cpu")) >> 20)
        if tried[-1] > room:
            raise torch.OutOfMemoryError
        return "done"

    with limited_to(1024):
        assert (work(300), tried) == ("done", [1024, 512, 256])
        with pytest.raises(torch.OutOfMemoryError):
            work(0)
