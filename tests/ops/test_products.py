import pytest
import torch
import torch.nn.functional as F

from accent_torch.ops.int8 import Int8Linear, Int8Rows, has_int8_products
from accent_torch.ops.products import linear

needs_int8 = pytest.mark.skipif(not has_int8_products(torch.device("cpu")), reason="it takes an x86 CPU")


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (5,), (2, 3), (2, 300)])
@pytest.mark.parametrize("out", [7, 10_001])
def test_linear_equals_torchs_for_any_number_of_rows(shape, capability, out, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    rows, weight = torch.randn(*shape, 64), torch.randn(out, 64)
    for bias in (None, torch.randn(out)):
        torch.testing.assert_close(linear(rows, weight, bias), F.linear(rows, weight, bias), atol=1e-4, rtol=0)


@needs_int8
def test_int8_products_are_close_for_rows_of_any_size_with_a_large_channel():
    rows, weight, bias = torch.randn(2, 5, 256), torch.randn(300, 256), torch.ones(300)
    rows[..., 7], weight[:, 7], rows[1, 0] = 20, 0, 0  # without the rotation, the error would be near 5%
    rows *= torch.logspace(-3, 3, 5)[:, None]
    exact, found = F.linear(rows, weight), Int8Linear(weight.half(), bias)(Int8Rows.of(rows)) - bias
    assert ((found - exact).norm(dim=2) <= 0.03 * exact.norm(dim=2)).all()


@needs_int8
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_int8_products_do_not_saturate(sign):
    """Rotated, a vector with only the first channel of each block is at the highest level everywhere."""
    rows = torch.zeros(40, 128)
    rows[:, ::32] = 1
    torch.testing.assert_close(Int8Linear(sign * rows)(Int8Rows.of(rows)), sign * rows @ rows.T, rtol=0.01, atol=0)


@needs_int8
def test_an_int8_row_does_not_depend_on_its_batch():
    rows, layer = torch.randint(-99, 99, (20, 64)) * 2.0 ** torch.arange(20)[:, None], Int8Linear(torch.randn(9, 64))
    torch.testing.assert_close(layer(Int8Rows.of(rows))[:2], layer(Int8Rows.of(rows[:2])))
