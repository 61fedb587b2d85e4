"""Which network a run starts from, with which weights, and how much of it trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import nn

from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError
from metriclab.models.embedder import Encoder, EncoderSpec
from metriclab.models.networks import NETWORKS, Expected, Library
from metriclab.models.pooling import Pooling


@dataclass(frozen=True)
class Backbone:
    library: Library
    name: str
    pretrained: bool = True
    weights: str | None = None
    frozen: bool = False
    train_blocks: int | None = None
    drop_tokens: float = 0.0
    freeze_batch_norm: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        NETWORKS[self.library].expects(self.name)
        if self.weights and not Path(self.weights).expanduser().is_file():
            raise InputError(f"backbone.weights: there is no file {self.weights}.")
        if self.train_blocks is not None and (self.frozen or self.train_blocks < 1):
            raise InputError(
                "backbone.train_blocks must be 1 or more, and cannot go with backbone.frozen=true."
            )
        if not 0 <= self.drop_tokens < 1 or (self.frozen and self.drop_tokens):
            raise InputError(
                "backbone.drop_tokens must be from 0 to below 1, and cannot go with backbone.frozen=true."
            )

    @property
    def expects(self) -> Expected:
        return NETWORKS[self.library].expects(self.name)

    @property
    def from_scratch(self) -> bool:
        return not (self.pretrained or self.weights)

    def encoder(self, pooling: Pooling, size: int, resize: Literal["crop", "squash"]) -> Encoder:
        expected = self.expects
        crop = expected.crop_fraction if resize == "crop" else 1.0
        preprocessing = Preprocessing(size, crop, resize, expected.interpolation)
        spec = EncoderSpec(self.library, self.name, pooling, preprocessing, expected.mean, expected.std)
        try:
            encoder = Encoder(spec, pretrained=self.pretrained and not self.weights)
        except InputError:
            raise
        except Exception as error:  # hub clients raise errors of many kinds
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Could not load {self.name} ({cause}). Without a network, pass a file as backbone.weights."
            ) from error
        if self.weights:
            self._load_file(encoder, Path(self.weights).expanduser())
        self._freeze(encoder)
        if self.drop_tokens:
            self.require_transformer(encoder, "backbone.drop_tokens")
            encoder.network.drop_tokens = self.drop_tokens
        return encoder

    def require_transformer(self, encoder: Encoder, setting: str) -> None:
        if encoder.network.cut is None:
            raise InputError(
                f"{setting} needs one of timm's plain vision transformers, such as backbone=dinov2_small, "
                f"and {self.name} is not one."
            )

    def _load_file(self, encoder: Encoder, path: Path) -> None:
        from timm.models import load_state_dict

        try:
            weights = encoder.network.adapt(load_state_dict(str(path), weights_only=True))
            missing = encoder.network.body.load_state_dict(weights, strict=False).missing_keys
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{path} does not hold weights for {self.name}: {cause}") from error
        if missing:
            raise InputError(
                f"{path} does not hold weights for {self.name}: {len(missing)} are missing, "
                f"such as {missing[0]}."
            )

    def _freeze(self, encoder: Encoder) -> None:
        parts = list(encoder.network.modules())
        fixed = parts if self.frozen else []
        if self.train_blocks:
            blocks = _blocks(encoder.network.body)
            if self.train_blocks > len(blocks):
                raise InputError(
                    f"backbone.train_blocks={self.train_blocks}, but {self.name} has {len(blocks)} blocks."
                )
            fixed = parts[: parts.index(blocks[-self.train_blocks])]
            if encoder.network.cut is not None:
                encoder.network.cut = len(blocks) - self.train_blocks
        if self.freeze_batch_norm is True or (self.freeze_batch_norm == "auto" and not self.from_scratch):
            fixed = fixed + [part for part in parts if isinstance(part, nn.modules.batchnorm._BatchNorm)]
        encoder.fixed = {name for name, part in encoder.network.named_modules() if part in fixed}
        for part in fixed:
            for parameter in part.parameters(recurse=False):
                parameter.requires_grad_(False)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """A network's repeated units, in order: its numbered children that hold layers of their own."""
    found = []
    for name, child in module.named_children():
        if not name.isdigit() and not name.rpartition("_")[2].isdigit():
            found += _blocks(child)
        elif any(layer is not child and list(layer.parameters(recurse=False)) for layer in child.modules()):
            found.append(child)
    return found
