"""Quicker kernels for a transformer on a CPU, where torch's usual ones leave half of the processor idle."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MAX_TOKENS = 1024  # beyond which the whole matrix of scores takes too much memory


def cpu_kernels(inputs: Tensor) -> AbstractContextManager:
    """Inside `with`, a network that takes `inputs` gets the quickest kernels. Only rounding changes."""
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return nullcontext()
    if torch.is_autocast_enabled("cpu"):
        return _ReplaceFunction(scaled_dot_product_attention, _attention)
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (
        _ReplaceFunction(linear, _linear) if has_avx512 and inputs.dtype == torch.float32 else nullcontext()
    )


class _ReplaceFunction(TorchFunctionMode):
    def __init__(self, original: Callable, replacement: Callable) -> None:
        super().__init__()
        self.original, self.replacement = original, replacement

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.replacement if func is self.original else func)(*args, **(kwargs or {}))


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Attention as two matrix products. In bf16 the fused kernel takes 2× as long, and its gradient 4×."""
    has_options = any(isinstance(option, Tensor) or option for option in options.values())
    if has_options or key.shape[-2] > _MAX_TOKENS:
        return scaled_dot_product_attention(query, key, value, **options)
    # The keys' mean adds the same to all of a query's scores, and would use up bf16's few digits.
    key = key - key.detach().mean(-2, keepdim=True)
    return ((query * query.shape[-1] ** -0.5) @ key.contiguous().mT).softmax(-1) @ value


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer by oneDNN. MKL, which torch would call, uses half of an AMD processor's vector width."""
    return linear(inputs.to_mkldnn(), weight, bias).to_dense()
