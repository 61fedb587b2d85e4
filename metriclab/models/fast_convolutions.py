"""BatchNorm folding and Winograd convolutions on a CPU in float32, with no change to the network."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from metriclab.allocator import keep_small_blocks
from metriclab.models import winograd

_INFERENCE_PIXELS = 64 * 224**2  # over all inputs; fewer would not repay preparing the filters
_TRAINING_PIXELS = 32 * 96**2  # in one batch, since training prepares them anew for each
_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups, as nn.Conv2d passes them


@dataclass(frozen=True)
class _Plan:
    """How to do one convolution."""

    scale: Tensor | None  # of each filter, by the BatchNorm that follows
    shift: Tensor | None
    tile: int | None

    def folded(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.scale is None or self.shift is None:
            return weight, bias
        shift = self.shift if bias is None else self.shift + bias * self.scale
        return weight * self.scale.view(-1, 1, 1, 1), shift


class FastConvolutions(TorchFunctionMode):
    """Inside `with`, BatchNorms are folded into their convolutions, and 3 × 3 ones go by Winograd's method.

    For inference, it is good for as long as the weights stay as they are, and threads may share it. For
    `training` it passes gradients, and folds only the BatchNorms that are frozen.
    """

    def __init__(self, network: nn.Module, example: Tensor, training: bool = False) -> None:
        super().__init__()
        self._plans: dict[Tensor, _Plan] = {}  # keyed by the convolution's weight
        self._ready: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # weights, folded and transformed
        self._folded: set[Tensor] = set()  # the running means of the BatchNorms to skip
        norms = (part for part in network.modules() if isinstance(part, nn.BatchNorm2d))
        fixed = {norm.running_mean for norm in norms if not training or _is_frozen(norm)}
        with torch.no_grad():
            modes = {part: part.training for part in network.modules()}
            with _Trace() as trace:
                network.eval()(example)
            for part, mode in modes.items():  # `train` would thaw the frozen layers
                part.training = mode
            for output, (images, weight, bias, *options) in trace.convolutions.items():
                if trace.calls[weight] == 1:
                    tile = (
                        winograd.best_tile(images.shape, weight.shape) if tuple(options) == _PLAIN else None
                    )
                    self._plans[weight] = plan = _Plan(*self._fold(trace, output, fixed), tile)
                    if not training:
                        filters, bias = plan.folded(weight, bias)
                        self._ready[weight] = winograd.transform(filters, tile) if tile else filters, bias

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and args[1] in self._folded:
            return args[0]
        if func is not torch.conv2d or kwargs or args[1] not in self._plans:
            return func(*args, **(kwargs or {}))
        images, weight, bias, *options = args
        plan, ready = self._plans[weight], self._ready.get(weight)
        filters, bias = ready or plan.folded(weight, bias)
        if plan.tile is None:
            return func(images, filters, bias, *options)
        if ready:
            return winograd.convolve(images, plan.tile, filters, bias)
        return winograd.Convolution.apply(images, filters, bias, plan.tile)

    def _fold(self, trace: "_Trace", output: Tensor, fixed: set) -> tuple[Tensor | None, Tensor | None]:
        """The scale and shift of a fixed BatchNorm, if that alone reads the convolution's output."""
        readers = trace.readers[output]
        if [func for func, _, _ in readers] != [nn.functional.batch_norm]:
            return None, None
        _, (_, mean, variance), options = readers[0]
        if options["training"] or trace.calls[mean] != 1 or mean not in fixed:
            return None, None
        self._folded.add(mean)
        gain, offset = options["weight"], options["bias"]
        scale = (variance + options["eps"]).rsqrt() * (1 if gain is None else gain)
        return scale, (0 if offset is None else offset) - mean * scale


def fast_convolutions_for(
    network: nn.Module, example: Tensor, count: int, dtype: torch.dtype, training: bool = False
) -> AbstractContextManager:
    """`FastConvolutions` if it applies, and if `count` inputs like `example` (a batch of one) repay it."""
    keep_small_blocks()
    if not example.is_cpu or dtype != torch.float32 or example.ndim != 4:
        return nullcontext()
    repays = count * example[0, 0].numel() >= (_TRAINING_PIXELS if training else _INFERENCE_PIXELS)
    return FastConvolutions(network, example, training) if repays else nullcontext()


def _is_frozen(norm: nn.Module) -> bool:
    return not norm.training and not any(parameter.requires_grad for parameter in norm.parameters())


class _Trace(TorchFunctionMode):
    """Records the convolutions of one forward pass, and every call that reads the values of their outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: dict[Tensor, tuple] = {}  # the arguments, by output
        self.readers: dict[Tensor, list[tuple]] = defaultdict(list)
        self.calls: Counter[Tensor] = Counter()  # by weight, or by running mean

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for given in (*args, *(kwargs or {}).values()):
                for value in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(value, Tensor) and value in self.convolutions:
                        self.readers[value].append((func, args, kwargs))
        if func is nn.functional.batch_norm:
            self.calls[args[1]] += 1
        # Some layers compute their filters anew in each forward pass, and those are not parameters.
        if func is torch.conv2d and not kwargs and len(args) == 7 and isinstance(args[1], nn.Parameter):
            self.calls[args[1]] += 1
            self.convolutions[result] = args
        return result
