"""The attention kernel, where Triton runs: on a GPU, or in the interpreter, as test_triton_rows.py arranges."""

import pytest
import torch
import torch.nn.functional as F

from credit.kernels.head import backend
from credit.kernels.self_check import find_attention_fault
from tests.helpers import DEVICE, close

pytestmark = pytest.mark.skipif(backend(torch.zeros(1, device=DEVICE)) != "triton", reason="Triton does not run here")
# The interpreter multiplies bf16 tiles as if they were integers.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "head_dim"), [(1, 8), (7, 64), (2, 80), (20, 128)])
def test_it_is_pytorchs_attention_over_the_filled_part_of_each_row(dtype, group, head_dim):
    from credit.kernels.decode_attention import attend

    torch.manual_seed(0)
    lengths = [1, 64, 530, 0]  # the last row is idle, and has no slot
    queries = torch.randn(4, 2, group, head_dim).to(DEVICE, dtype)
    keys, values = torch.randn(2, 3, 2, 531, head_dim).to(DEVICE, dtype)
    for row, length in enumerate(lengths[:3]):
        keys[row, :, length:] = torch.nan
        values[row, :, length:] = torch.nan

    output = attend(queries, keys, values, torch.tensor(lengths, device=DEVICE), 0.3)
    for row, length in enumerate(lengths[:3]):
        inputs = (queries[row], keys[row, :, :length], values[row, :, :length])
        expected = F.scaled_dot_product_attention(*(tensor.double() for tensor in inputs), scale=0.3)
        close(output[row], expected, atol=1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps)
    assert not output[3].any()


def test_the_check_at_start_up_passes_it_and_sees_a_wrong_one(monkeypatch):
    from credit.kernels import decode_attention

    assert find_attention_fault(torch.float32, torch.device(DEVICE)) is None
    attend = decode_attention.attend
    one_token_short = lambda q, k, v, lengths, scale: attend(q, k, v, lengths.clamp(max=599), scale)  # noqa: E731
    monkeypatch.setattr(decode_attention, "attend", one_token_short)
    assert "differs" in find_attention_fault(torch.float32, torch.device(DEVICE))
