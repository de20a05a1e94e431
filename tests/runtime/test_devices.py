import pytest
import torch

from captioner.runtime.devices import inference_context


@pytest.mark.parametrize(("rows", "inner", "columns"), [(3, 512, 2048), (300, 512, 700), (64, 3000, 64)])
def test_full_precision_products_are_not_rounded(rows, inner, columns):
    torch.manual_seed(0)
    left, right, bias = torch.randn(2, rows, inner), torch.randn(2, inner, columns), torch.randn(columns)
    exact = left.double() @ right.double()
    with inference_context(torch.device("cpu"), torch.float32):
        products = left @ right, left[0] @ right[0], torch.addmm(bias, left[0], right[0])
    for actual, expected in zip(products, (exact, exact[0], exact[0] + bias), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-3)  # bf16 differs by 0.1 or more


def test_matmul_precision_is_restored_after_an_error():
    previous_precision = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyError), inference_context(torch.device("cpu"), torch.float32):
        raise KeyError
    assert torch.backends.mkldnn.matmul.fp32_precision == previous_precision
