"""A custom backbone: any module from inputs to features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from metriclab.data.decoding import REVISION
from metriclab.errors import InputError
from metriclab.models.backbone import Backbone, Resize
from metriclab.models.embedder import Encoder
from metriclab.models.networks import InputConfig, Network
from metriclab.models.pooling import Pooling

OPTIONS = ("pretrained", "frozen", "train_blocks", "blend", "freeze_batch_norm")  # every backbone takes these
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class CustomNetwork(Network):
    """`body` gives N × C features or, to be pooled, N × C × H × W or N × positions × C."""

    def __init__(self, body: nn.Module, unpooled: bool) -> None:
        super().__init__("", 0, unpooled, False)
        self.body = body

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.body(inputs.contiguous())  # as code that calls `view` expects
        if not isinstance(features, Tensor) or features.ndim not in (2, 3, 4):
            raise InputError(f"The backbone must return one tensor of N × D features, not {features!r:.60}.")
        if features.ndim == 2 and self.unpooled:
            raise InputError("The backbone has pooled its features already. Set head.pooling=native.")
        features = features.flatten(2).transpose(1, 2) if features.ndim == 4 else features
        return features if self.unpooled or features.ndim == 2 else features.mean(1)


@dataclass(frozen=True)
class CustomBackbone(Backbone):
    """`make` gives the network. Photos are normalised by its timm `pretrained_cfg`, or as for ImageNet."""

    library: Literal["metriclab"] = "metriclab"
    name: str = ""
    pretrained: bool | None = None  # type: ignore[assignment]
    make: Callable[[], nn.Module] = nn.Identity
    takes_images = False

    @cached_property
    def body(self) -> nn.Module:
        if not isinstance(body := self.make(), nn.Module):
            raise InputError(f"A backbone must be a torch.nn.Module, and {self.name} gives {body!r:.60}.")
        return body

    @property
    def input_config(self) -> InputConfig:
        configs = (getattr(part, "pretrained_cfg", None) for part in self.body.modules())
        config: Any = next((config for config in configs if config), _IMAGENET)
        size, crop = config.get("input_size", [224])[-1], min(config.get("crop_pct", 1.0), 1.0)
        return InputConfig(size, crop, "bicubic", config["mean"], config["std"])

    @cached_property
    def from_scratch(self) -> bool:
        """The opposite of `pretrained` or, if that is None, whether the weights show no earlier training."""
        if self.pretrained is not None:
            return not self.pretrained
        return not learned_weights(self.body)

    def network(self, pooling: Pooling, size: int, download: bool = True) -> Network:
        return CustomNetwork(self.body, pooling != "native")

    def encoder(
        self, pooling: Pooling, size: int, resize: Resize, download: bool = True, revision: int = REVISION
    ) -> Encoder:
        spec = self._spec(self.name, pooling, size, resize, revision)
        return Encoder(spec, network=self.network(pooling, size))

    def _require_known(self) -> None:
        pass


def learned_weights(network: nn.Module) -> list[Tensor]:
    """The weights that show earlier training: those that are frozen, and norms' gains that vary."""
    norms: Any = (part for part in network.modules() if "Norm" in type(part).__name__)
    gains = [norm.weight for norm in norms if isinstance(getattr(norm, "weight", None), Tensor)]
    frozen = [weight for weight in network.parameters() if not weight.requires_grad]
    return [*frozen, *(gain for gain in gains if gain.min() != gain.max())]


class CustomEncoder(Encoder):
    """Takes inputs like `example` as they are. It knows no way from a photo to such an input."""

    def __init__(self, network: Network, pooling: Pooling, example: Tensor) -> None:
        nn.Module.__init__(self)
        self.network, self.is_built_in, self.frozen_modules = network, False, set()
        try:
            with torch.no_grad():
                self._add_pooling(pooling, self.network.eval()(example))
        except (RuntimeError, AssertionError) as error:
            kind = f"{str(example.dtype).removeprefix('torch.')} inputs of shape {tuple(example.shape[1:])}"
            raise InputError(f"The backbone cannot take {kind} ({error}).") from error

    def features(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)
