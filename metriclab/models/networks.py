"""Networks by library and name, all behind one interface.

A network gives either its own pooled features (N × C) or, for a pooling of ours, its local features
(N × positions × C). The name that a model stores may end in a space and the network's options, as JSON.
"""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn

from metriclab.errors import InputError, unknown
from metriclab.models import transformer
from metriclab.models.hub import is_hub_name, read_hub_config
from metriclab.models.kernels import cpu_kernels

Library = Literal["timm", "torchvision", "metriclab"]


@dataclass(frozen=True)
class InputConfig:
    """The input that a network's weights were trained on."""

    size: int = 32
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


class Network(nn.Module):
    """The interface over a library's model, `body`. With `unpooled`, it gives features before pooling."""

    body: nn.Module
    first_trained_block: int | None = None  # None unless it is a plain vision transformer
    drop_tokens = 0.0  # the fraction of the patch tokens that the late blocks drop in training

    def __init__(self, name: str, size: int, unpooled: bool, pretrained: bool) -> None:
        super().__init__()
        self.unpooled = unpooled

    @staticmethod
    def input_config(name: str) -> InputConfig:
        """What the named weights expect. Refuses a name that the library does not have."""
        raise NotImplementedError

    @staticmethod
    def stored_name(name: str) -> str:
        """The name from which the network is built, now and whenever its model is opened."""
        return name

    def load_from_hub(self, name: str) -> None:
        raise NotImplementedError

    def adapt(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weights from a file, fitted to this network's image size."""
        return weights

    def early_blocks(self, images: Tensor) -> Tensor:
        assert self.first_trained_block is not None
        with cpu_kernels(images):
            return transformer.early_blocks(self.body, images, self.first_trained_block)

    def late_blocks(self, tokens: Tensor) -> Tensor:
        assert self.first_trained_block is not None
        with cpu_kernels(tokens := tokens.float()):
            return transformer.late_blocks(
                self.body, tokens, self.first_trained_block, self.unpooled, self.drop_tokens
            )


def _with_options(name: str, options: dict[str, Any]) -> str:
    return f"{name} {json.dumps(options, sort_keys=True)}" if options else name


def _name_and_options(stored: str) -> tuple[str, dict[str, Any]]:
    name, _, options = stored.partition(" {")
    try:
        return name, json.loads("{" + (options or "}"))
    except ValueError:
        raise InputError(f"The options in the network's name '{stored}' are not JSON.") from None


def _as_local_features(features: Tensor) -> Tensor:
    return features.flatten(2).transpose(1, 2) if features.ndim == 4 else features


class TinyNetwork(Network):
    """Four convolutions: enough for glyphs, and quick on any CPU."""

    def __init__(self, name: str, size: int, unpooled: bool, pretrained: bool) -> None:
        super().__init__(name, size, unpooled, pretrained)
        if pretrained:
            raise InputError("backbone=tiny has no pretrained weights. Try backbone=resnet18.")
        self.body = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(before, after, 3, stride, padding=1, bias=False),
                    nn.BatchNorm2d(after),
                    nn.ReLU(),
                )
                for before, after, stride in [(3, 32, 2), (32, 64, 2), (64, 96, 1), (96, 128, 2)]
            )
        )

    @staticmethod
    def input_config(name: str) -> InputConfig:
        if name != "tiny":
            raise unknown("built-in network", name, ["tiny"])
        return InputConfig()

    def forward(self, images: Tensor) -> Tensor:
        features = _as_local_features(self.body(images))
        return features if self.unpooled else features.mean(1)


class TimmNetwork(Network):
    """A timm model without its classifier. A plain vision transformer runs in two stages."""

    def __init__(self, name: str, size: int, unpooled: bool, pretrained: bool) -> None:
        import timm

        super().__init__(name, size, unpooled, pretrained)
        name, options = _name_and_options(name)
        if sources := [key for key in options if key.startswith(("pretrained", "checkpoint", "cache"))]:
            raise InputError(
                f"The options of {name} may only shape the network, and '{sources[0]}' does not."
            )
        if self._config(name).fixed_input_size or "img_size" in options:
            options["img_size"] = size
        self.options: dict[str, Any] = options | {"num_classes": 0}
        self.body = timm.create_model(name, pretrained=pretrained, **self.options)
        self.first_trained_block = 0 if transformer.is_plain(self.body) else None

    @staticmethod
    def stored_name(name: str) -> str:
        name, options = read_hub_config(name)[:2] if is_hub_name(name) else _name_and_options(name)
        if "_dinov3" in name.partition(".")[0]:  # trained for its class token, where timm takes the average
            options = {"global_pool": "token"} | options
        return _with_options(name, options)

    def load_from_hub(self, name: str) -> None:
        import timm

        self.body.load_state_dict(timm.create_model(name, pretrained=True, **self.options).state_dict())

    @staticmethod
    @cache  # timm sorts all of its names for each list
    def _config(name: str):  # type: ignore[no-untyped-def]
        import timm

        # Only registered names: a stored model must not be able to point timm at a hub or a folder.
        architecture, _, tag = name.partition(".")
        if architecture not in timm.list_models():
            raise unknown("timm model", name, timm.list_models())
        if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise unknown("timm weights", name, tagged)
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()

    @staticmethod
    def input_config(name: str) -> InputConfig:
        if is_hub_name(name):
            name, _, overrides = read_hub_config(name)
            config = replace(TimmNetwork._config(name), **overrides)
        else:
            config = TimmNetwork._config(_name_and_options(name)[0])
        crop = min(config.crop_pct, 1.0)
        return InputConfig(
            config.input_size[-1], crop, config.interpolation, tuple(config.mean), tuple(config.std)
        )

    def adapt(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        from inspect import getmodule

        convert = getattr(getmodule(self.body), "checkpoint_filter_fn", None)
        return convert(weights, self.body) if convert else weights

    def forward(self, images: Tensor) -> Tensor:
        if self.first_trained_block is not None:
            return self.late_blocks(self.early_blocks(images))
        if not self.unpooled:
            return self.body(images)
        features = self.body.forward_features(images)  # type: ignore[operator]
        if features.ndim == 3:
            return features[:, getattr(self.body, "num_prefix_tokens", 0) :]
        channels_last = features.shape[1] != self.body.num_features
        return features.flatten(1, 2) if channels_last else _as_local_features(features)


class TorchvisionNetwork(Network):
    """`name` is `resnet50`, or `resnet50.IMAGENET1K_V1` for other weights than the default ones."""

    def __init__(self, name: str, size: int, unpooled: bool, pretrained: bool) -> None:
        from torchvision.models import get_model
        from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

        super().__init__(name, size, unpooled, pretrained)
        name, stored = _name_and_options(name)
        architecture, self.prefix_tokens = name.partition(".")[0], stored.get("prefix_tokens", 0)
        # These two rescale their input only when pretrained, and a stored model is rebuilt without weights.
        options = {"transform_input": True} if architecture in ("googlenet", "inception_v3") else {}
        model = get_model(architecture, weights=self._weights(name) if pretrained else None, **options).eval()
        if options:
            model.aux_logits, model.AuxLogits, model.aux1, model.aux2 = False, None, None, None

        # torchvision has no common way to drop a classifier, so trace the model and cut it.
        names = get_graph_node_names(model, suppress_diff_warning=True)[1]
        probe = torch.zeros(2, 3, self.input_config(name).size, self.input_config(name).size)
        with torch.no_grad():
            outputs = create_feature_extractor(model, names, suppress_diff_warning=True).eval()(probe)
        shapes = {key: value.shape for key, value in outputs.items() if isinstance(value, Tensor)}
        classes = shapes[names[-1]][1]
        features = {key: shape for key, shape in shapes.items() if len(shape) > 1 and shape[1] != classes}
        cuts = [key for key, shape in features.items() if not unpooled or shape[2:].numel() > 1]
        self.body = create_feature_extractor(model, {cuts[-1]: "features"}, suppress_diff_warning=True)

    @staticmethod
    def stored_name(name: str) -> str:
        return _with_options(name, {"prefix_tokens": 1} if name.startswith("vit_") else {})

    @staticmethod
    def _weights(name: str):  # type: ignore[no-untyped-def]
        from torchvision import models

        architecture, _, tag = name.partition(".")
        if architecture not in (known := models.list_models(models)):
            raise unknown("torchvision model", name, known)
        choices = models.get_model_weights(architecture).__members__
        if (tag or "DEFAULT") not in choices:
            raise unknown(f"weights of {architecture}", tag, choices)
        return choices[tag or "DEFAULT"]

    @staticmethod
    def input_config(name: str) -> InputConfig:
        rule = TorchvisionNetwork._weights(name).transforms()
        size, crop = rule.crop_size[0], rule.crop_size[0] / rule.resize_size[0]
        return InputConfig(size, min(crop, 1.0), rule.interpolation.value, tuple(rule.mean), tuple(rule.std))

    def forward(self, images: Tensor) -> Tensor:
        features = _as_local_features(self.body(images)["features"])
        if self.unpooled:
            return features[:, self.prefix_tokens :]
        return features if features.ndim == 2 else features.mean(1)


NETWORKS: dict[str, type[Network]] = {
    "timm": TimmNetwork,
    "torchvision": TorchvisionNetwork,
    "metriclab": TinyNetwork,
}
