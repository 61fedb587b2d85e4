"""The log-sum-exp over each anchor's pairs, which several losses are built from."""

from typing import Any

from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from metriclab.mining import Pairs


class _LogSumExp(Function):
    """Keeps the softmax, which is the gradient, so that the backward pass is one product."""

    @staticmethod
    def forward(ctx: Any, similarity: Tensor, logits: Tensor, scale: float, dim: int) -> Tensor:
        softmax = logits.softmax(dim)
        ctx.save_for_backward(softmax)
        ctx.scale, ctx.dim = scale, dim
        return logits.amax(dim) - softmax.amax(dim).log_()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (softmax,) = ctx.saved_tensors
        return softmax * (ctx.scale * grad).unsqueeze(ctx.dim), None, None, None


def log_sum_exp(pairs: Pairs, scale: float, dim: int = 1) -> Tensor:
    """log Σ exp(scale · s) over the pairs of each row (or column); finite but hugely negative without any."""
    return _LogSumExp.apply(pairs.similarity, pairs.masked(scale), scale, dim)


def log1p_sum_exp(pairs: Pairs, scale: float, threshold: float, dim: int = 1) -> Tensor:
    """log(1 + Σ exp(scale · (s − threshold))) over the pairs of each row (or column)."""
    return F.softplus(log_sum_exp(pairs, scale, dim) - scale * threshold, threshold=40)
