"""Gradient caching (Gao, Zhang, Han and Callan, 2021): a whole batch's gradient in one chunk's memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states


def embed_in_chunks(model: nn.Module, inputs: Any, size: int) -> Tensor:
    """`model(inputs)`, computed `size` rows at a time, and once more in the backward pass."""
    chunks, weights = _chunks(inputs, size), [weight for weight in model.parameters() if weight.requires_grad]
    if not weights or _requires_grad(inputs):  # gradients must reach more than the model's weights
        return torch.cat([checkpoint(model, chunk, use_reentrant=False) for chunk in chunks])
    return _Recomputed.apply(model, chunks, *weights)


class _Recomputed(torch.autograd.Function):
    """One node for all the chunks, which gives each weight its gradient once, as DDP requires.

    `checkpoint` alone would keep every chunk's graph. Its small blocks fragment the heap, which on a CPU then
    grows by 100 MB for each chunk of a ResNet-50.
    """

    @staticmethod
    def forward(ctx: Any, model: nn.Module, chunks: list[Any], *weights: Tensor) -> Tensor:
        device, embeddings = weights[0].device.type, []
        ctx.model, ctx.chunks, ctx.weights, ctx.states = model, chunks, weights, []
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        for chunk in chunks:
            ctx.states.append(_rng_state(weights[0]))
            with torch.enable_grad():  # without gradients, a model may take another path
                embeddings.append(checkpoint(model, chunk, use_reentrant=False).detach())
        ctx.sizes = [len(part) for part in embeddings]
        return torch.cat(embeddings)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, present = ctx.weights, _rng_state(ctx.weights[0])
        totals: list[Tensor | None] = [None] * len(weights)
        for chunk, state, part in zip(ctx.chunks, ctx.states, gradient.split(ctx.sizes), strict=True):
            _set_rng_state(weights[0], *state)
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                embeddings = ctx.model(chunk)
            for index, own in enumerate(torch.autograd.grad(embeddings, weights, part, allow_unused=True)):
                if own is not None:
                    total = totals[index]
                    totals[index] = own.clone() if total is None else total.add_(own)
        _set_rng_state(weights[0], *present)
        return None, None, *totals


def _rng_state(weight: Tensor) -> tuple[Tensor, list[int], list[Tensor]]:
    return torch.get_rng_state(), *get_device_states(weight)


def _set_rng_state(weight: Tensor, cpu: Tensor, devices: list[int], states: list[Tensor]) -> None:
    torch.set_rng_state(cpu)
    if devices:
        set_device_states(devices, states, device_type=weight.device.type)


def _requires_grad(inputs: Any) -> bool:
    if isinstance(inputs, Tensor | str):
        return getattr(inputs, "requires_grad", False)
    return any(map(_requires_grad, inputs.values() if isinstance(inputs, Mapping) else inputs))


def _chunks(inputs: Any, size: int) -> list[Any]:
    """A batch in parts. It is a tensor or a list of texts, or a list or dictionary of those."""
    if isinstance(inputs, Mapping):
        return [dict(zip(inputs, part, strict=True)) for part in _chunks(list(inputs.values()), size)]
    if isinstance(inputs, Tensor) or isinstance(inputs[0], str):
        return [inputs[start : start + size] for start in range(0, len(inputs), size)]
    return [list(part) for part in zip(*(_chunks(column, size) for column in inputs), strict=True)]
