"""Which network a run starts from, with which weights, and how much of it trains."""

from dataclasses import dataclass
from pathlib import Path
from string import digits
from typing import ClassVar, Literal

from torch import Tensor, nn

from metriclab.data.decoding import REVISION
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError, first_line
from metriclab.models.embedder import Encoder, EncoderSpec
from metriclab.models.networks import NETWORKS, InputConfig, Library, Network, is_hub_name
from metriclab.models.pooling import Pooling
from metriclab.range_checks import require_count, require_within

Resize = Literal["crop", "squash"]
_HEADS = {"classif", "classifier", "fc", "head", "head_dist", "heads", "last_linear"}


class DownloadError(InputError):
    """A network's pretrained weights could not be had."""


@dataclass(frozen=True)
class Backbone:
    """The settings under `backbone`: which network a run starts from, and how much of it trains.

    It holds only settings, and `encoder` builds the network. A run replaces each "auto" by a value that suits
    the network and the data.

    Args:
        library: "timm", "torchvision", or "metriclab" for the small network named "tiny".
        name: The network's name in that library, with an optional tag for its weights, as in
            "resnet50.a1_in1k". timm also takes "hf-hub:OWNER/MODEL" and "local-dir:FOLDER".
        pretrained: Whether to download the pretrained weights. Defaults to True.
        weights: A state dict or safetensors file, in place of the download. Defaults to None.
        frozen: Whether the whole network is frozen, so that only the head trains. Defaults to False.
        train_blocks: How many of the last blocks train, or None for all. Defaults to "auto", which is the
            last third of a pretrained plain vision transformer and all of any other network.
        drop_tokens: The fraction of a transformer's patch tokens that its trained blocks drop in training,
            from 0 to 0.95. Defaults to "auto", which is 0.5 if at most half of the blocks train.
        freeze_mlp: Whether the weight matrices of a transformer's MLPs are frozen. Defaults to False.
        blend: After training, the weights move this fraction of the way back to where they started, from 0 to
            1. Defaults to 0.0.
        freeze_batch_norm: Whether BatchNorm's statistics and weights are frozen. Defaults to "auto", which
            freezes them unless the network starts from scratch.

    Raises:
        InputError: If the name is unknown, the file is missing, a setting is out of range, or `frozen` comes
            with `train_blocks`, `drop_tokens` or `blend`.

    Examples:
        >>> import torch
        >>> from metriclab.models.backbone import Backbone
        >>> encoder = Backbone("metriclab", "tiny", pretrained=False).encoder("avg", 32, "squash")
        >>> encoder(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 128])
    """

    library: Library
    name: str
    pretrained: bool = True
    weights: str | None = None
    frozen: bool = False
    train_blocks: int | Literal["auto"] | None = "auto"
    drop_tokens: float | Literal["auto"] = "auto"
    freeze_mlp: bool = False
    blend: float = 0.0
    freeze_batch_norm: bool | Literal["auto"] = "auto"
    takes_images: ClassVar[bool] = True  # a custom backbone may take other inputs

    def __post_init__(self) -> None:
        self._require_known()
        if self.weights and not Path(self.weights).expanduser().is_file():
            raise InputError(f"backbone.weights: there is no file {self.weights}.")
        if self.train_blocks not in (None, "auto"):
            require_count("backbone.train_blocks", self.train_blocks)
        if self.drop_tokens != "auto":
            require_within("backbone.drop_tokens", self.drop_tokens, 0, 0.95)
        require_within("backbone.blend", self.blend, 0, 1)
        if self.frozen and {self.train_blocks, self.drop_tokens, self.blend} - {None, "auto", 0}:
            raise InputError(
                "backbone.frozen=true cannot go with backbone.train_blocks, drop_tokens or blend."
            )

    @property
    def input_config(self) -> InputConfig:
        """The image size, crop, interpolation, mean and standard deviation that the weights expect."""
        return NETWORKS[self.library].input_config(self.name)

    @property
    def from_scratch(self) -> bool:
        """Whether the network starts from random weights."""
        return not (self.pretrained or self.weights)

    def encoder(
        self, pooling: Pooling, size: int, resize: Resize, download: bool = True, revision: int = REVISION
    ) -> Encoder:
        """Build the network, with its input normalisation and its pooling.

        Args:
            pooling: "native" for the network's own, or "avg", "max", "avg_max", "gem" or "second_order".
            size: The side of the input images, in pixels.
            resize: "squash" to resize a photo to a square, or "crop" to take its centre.
            download: Whether to fetch pretrained weights. Pass False if you will load others. Defaults to
                True.
            revision: With 1, it decodes and pools as the runs of format 1 did. Defaults to the latest.

        Returns:
            A module in evaluation mode, from N × 3 × H × W images (uint8, or floats in 0..1) to N × C
                features.

        Raises:
            InputError: If the weights cannot be fetched or do not fit, or the network cannot take that size.
        """
        name = NETWORKS[self.library].stored_name(self.name) if revision > 1 else self.name
        spec = self._spec(name, pooling, size, resize, revision)
        fetch = download and self.pretrained and not self.weights
        try:
            encoder = Encoder(spec, pretrained=fetch and not is_hub_name(self.name))
            if fetch and is_hub_name(self.name):
                encoder.network.load_from_hub(self.name)
        except InputError:
            raise
        except Exception as error:  # hub clients raise errors of many kinds
            cause = first_line(error)
            raise DownloadError(
                f"Could not load {self.name} ({cause}). Without a network, pass a file as backbone.weights."
            ) from error
        if self.weights:
            self._load_file(encoder, Path(self.weights).expanduser())
        return encoder

    def network(self, pooling: Pooling, size: int, download: bool = True) -> Network:
        """Build the bare network, for inputs that are normalised already.

        Args:
            pooling: The pooling that will follow.
            size: The side of the input images, in pixels.
            download: Whether to fetch pretrained weights. Defaults to True.

        Returns:
            A module that gives N × C features for "native" pooling, or else N × positions × C.
        """
        return self.encoder(pooling, size, "squash", download).network

    def _spec(self, name: str, pooling: Pooling, size: int, resize: Resize, revision: int) -> EncoderSpec:
        expected = self.input_config
        crop = expected.crop_fraction if resize == "crop" else 1.0
        preprocessing = Preprocessing(size, crop, resize, expected.interpolation, revision)
        return EncoderSpec(self.library, name, pooling, preprocessing, expected.mean, expected.std)

    def _require_known(self) -> None:
        NETWORKS[self.library].input_config(self.name)

    def _load_file(self, encoder: Encoder, path: Path) -> None:
        from timm.models import load_state_dict

        try:
            weights = encoder.network.adapt(load_state_dict(str(path), weights_only=True))
            missing, unexpected = encoder.network.body.load_state_dict(weights, strict=False)
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{path} does not hold weights for {self.name}: {cause}") from error
        if missing:
            raise InputError(
                f"{path} does not hold weights for {self.name}: {len(missing)} are missing, "
                f"such as {missing[0]}."
            )
        if extra := _extra_layer_keys(encoder.network.body, {key: weights[key] for key in unexpected}):
            raise InputError(
                f"{path} holds the weights of a larger network than {self.name}: {len(extra)} are left over, "
                f"such as {extra[0]}. Set the backbone that they were trained in."
            )

    def freeze(
        self, encoder: Encoder, train_blocks: int | None, drop_tokens: float, batch_norm: bool
    ) -> None:
        """Freeze the parts of an encoder that do not train, in place. `frozen` and `freeze_mlp` apply too.

        Args:
            encoder: What `encoder` built.
            train_blocks: How many of the last blocks train, or None for all.
            drop_tokens: The fraction of the patch tokens that those blocks drop in training.
            batch_norm: Whether to freeze every BatchNorm.

        Raises:
            InputError: If the network has fewer blocks, or `drop_tokens` or `freeze_mlp` is set and it is not
                a plain vision transformer.
        """
        if (drop_tokens or self.freeze_mlp) and encoder.network.first_trained_block is None:
            raise InputError(
                f"backbone.{'drop_tokens' if drop_tokens else 'freeze_mlp'} needs one of timm's plain vision "
                f"transformers, such as backbone=dinov2_small, and {self.name} is not one."
            )
        encoder.network.drop_tokens = drop_tokens
        parts = list(encoder.network.modules())
        frozen_parts = parts if self.frozen else []
        if train_blocks:
            blocks = blocks_of(encoder.network.body)
            if train_blocks > len(blocks):
                raise InputError(
                    f"backbone.train_blocks={train_blocks}, but {self.name} has {len(blocks)} blocks."
                )
            frozen_parts = parts[: parts.index(blocks[-train_blocks])]
            if encoder.network.first_trained_block is not None:
                encoder.network.first_trained_block = len(blocks) - train_blocks
        if batch_norm:
            frozen_parts = frozen_parts + [
                part for part in parts if isinstance(part, nn.modules.batchnorm._BatchNorm)
            ]
        encoder.frozen_modules = {
            name for name, part in encoder.network.named_modules() if part in frozen_parts
        }
        for part in frozen_parts:
            for parameter in part.parameters(recurse=False):
                parameter.requires_grad_(False)
        for name, parameter in encoder.network.named_parameters():
            if self.freeze_mlp and ".mlp." in name and parameter.ndim == 2:
                parameter.requires_grad_(False)


def _extra_layer_keys(body: nn.Module, unused: dict[str, Tensor]) -> list[str]:
    """The keys in `unused` that belong to a feature extractor, and not to a classifier or a buffer."""
    parts = {name.rstrip(digits) for name, _ in body.named_children()} - _HEADS
    parts |= {"cls_token", "dist_token", "reg_token", "pos_embed"}
    computed = dict(body.named_buffers())
    return [
        key
        for key, value in unused.items()
        if key.partition(".")[0].rstrip(digits) in parts and key not in computed and value.is_floating_point()
    ]


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """A network's repeated units, in order: its numbered children that hold layers of their own."""
    found = []
    for name, child in module.named_children():
        if not name.isdigit() and not name.rpartition("_")[2].isdigit():
            found += blocks_of(child)
        elif any(layer is not child and list(layer.parameters(recurse=False)) for layer in child.modules()):
            found.append(child)
    return found
