"""Quicker forward passes on a CPU in float32, for any network and with no change to it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from metriclab.models import winograd

_PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups, as nn.Conv2d passes them


class Shortcuts(TorchFunctionMode):
    """Inside `with`, BatchNorms are folded into their convolutions, and 3 × 3 ones go by Winograd's method.

    It is good for as long as the weights stay as they are, in evaluation mode. Threads may share one.
    """

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        super().__init__()
        self._filters: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # by the convolution's own weight
        self._transformed: dict[Tensor, tuple[int, Tensor]] = {}  # the same, with the side of a tile
        self._folded: set[Tensor] = set()  # the running means of the BatchNorms to pass over
        with torch.no_grad():
            with _Trace() as trace:
                network(example)
            for output, (images, weight, bias, *options) in trace.convolutions.items():
                if trace.calls[weight] == 1:
                    filters, bias = self._fold(weight, bias, trace.readers[output], trace.calls)
                    self._filters[weight] = filters, bias
                    if tuple(options) == _PLAIN and (tile := winograd.best_tile(images.shape, weight.shape)):
                        self._transformed[weight] = tile, winograd.transform(filters, tile)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and args[1] in self._folded:
            return args[0]
        if func is torch.conv2d and not kwargs and args[1] in self._filters:
            filters, bias = self._filters[args[1]]
            if args[1] in self._transformed:
                return winograd.convolve(args[0], *self._transformed[args[1]], bias)
            return func(args[0], filters, bias, *args[3:])
        return func(*args, **(kwargs or {}))

    def _fold(
        self, weight: Tensor, bias: Tensor | None, readers: list[tuple], calls: Counter
    ) -> tuple[Tensor, Tensor | None]:
        """The filters and bias, with the BatchNorm inside if nothing else reads the convolution's output."""
        if [func for func, _, _ in readers] != [nn.functional.batch_norm]:
            return weight, bias
        _, (_, mean, variance), options = readers[0]
        if options["training"] or calls[mean] != 1:
            return weight, bias
        self._folded.add(mean)
        statistics = mean, variance, options["eps"], options["weight"], options["bias"]
        filters, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        return filters.detach(), bias.detach()


class _Trace(TorchFunctionMode):
    """Notes the convolutions of one pass, and every call that reads the values of their outputs."""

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
        # Some layers compute their filters anew in each pass, and those are no parameters.
        if func is torch.conv2d and not kwargs and len(args) == 7 and isinstance(args[1], nn.Parameter):
            self.calls[args[1]] += 1
            self.convolutions[result] = args
        return result
