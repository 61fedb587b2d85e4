"""The quicker kernels give what torch's own do."""

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from metriclab.models.kernels import cpu_kernels


def with_gradients(function, inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.square().sum(), inputs)]


def test_attention_in_bf16_is_near_float32s_although_the_keys_share_a_large_mean():
    query, key, value = torch.randn(3, 2, 4, 50, 16, generator=torch.Generator().manual_seed(0))
    inputs = query, key + 30, value
    with torch.autocast("cpu"), cpu_kernels(query):
        found = with_gradients(scaled_dot_product_attention, inputs)
    for ours, exact in zip(found, with_gradients(scaled_dot_product_attention, inputs), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 2.0}, {"attn_mask": torch.eye(5) > 0}])
def test_attention_keeps_its_options(options):
    inputs = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        usual = scaled_dot_product_attention(*inputs, **options)
        with cpu_kernels(inputs):
            assert scaled_dot_product_attention(*inputs, **options).equal(usual)


@pytest.mark.parametrize("shape", [(7, 24), (3, 7, 24)])
def test_a_linear_layer_in_float32_agrees(shape):
    torch.manual_seed(0)
    inputs = torch.randn(shape), torch.randn(10, 24), torch.randn(10)
    with cpu_kernels(inputs[0]):
        found = with_gradients(linear, inputs)
    torch.testing.assert_close(found, with_gradients(linear, inputs), rtol=1e-4, atol=1e-3)
