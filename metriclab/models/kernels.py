"""Quicker kernels for a transformer on a CPU, where torch's usual ones leave half of the processor idle."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_MOST_TOKENS = 1024  # beyond which the whole matrix of scores takes too much memory


def cpu_kernels(inputs: Tensor) -> AbstractContextManager:
    """Inside `with`, a network that takes `inputs` gets the quickest kernels. Only rounding changes."""
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return nullcontext()
    if torch.is_autocast_enabled("cpu"):
        return _Replacing(scaled_dot_product_attention, _attention)
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _Replacing(linear, _linear) if wide and inputs.dtype == torch.float32 else nullcontext()


class _Replacing(TorchFunctionMode):
    def __init__(self, usual: Callable, quicker: Callable) -> None:
        super().__init__()
        self.usual, self.quicker = usual, quicker

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.quicker if func is self.usual else func)(*args, **(kwargs or {}))


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """As two plain products. In bf16 the fused kernel takes twice as long, and its gradient four times."""
    has_options = any(isinstance(option, Tensor) or option for option in options.values())
    if has_options or key.shape[-2] > _MOST_TOKENS:
        return scaled_dot_product_attention(query, key, value, **options)
    # The keys' mean adds the same to all of a query's scores, and would use up bf16's few digits.
    key = key - key.detach().mean(-2, keepdim=True)
    return ((query * query.shape[-1] ** -0.5) @ key.contiguous().mT).softmax(-1) @ value


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """By oneDNN. MKL, which torch would call, uses only half of the vector width of an AMD processor."""
    return linear(inputs.to_mkldnn(), weight, bias).to_dense()
