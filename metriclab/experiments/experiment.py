"""From settings to the data, the model and the method. Everything is checked, and nothing is written."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor, nn

from metriclab.errors import InputError
from metriclab.experiments.components import build
from metriclab.experiments.config import PairingError
from metriclab.experiments.dataset import Data, Source, read, split
from metriclab.experiments.hardware import hardware_of
from metriclab.experiments.resolve import Facts, Resolved, filled_in, resolve
from metriclab.experiments.settings import Settings
from metriclab.losses import Loss, as_loss
from metriclab.mining import Miner, as_miner
from metriclab.models.backbone import Backbone, blocks_of
from metriclab.models.batches import infer
from metriclab.models.custom import CustomEncoder
from metriclab.models.embedder import Embedder, Encoder, FrozenBlocks
from metriclab.models.heads import LinearHead
from metriclab.runs.model import inherit
from metriclab.training.module import require_frozen_batch_norm


@dataclass(frozen=True)
class Experiment:
    """All that a run trains and scores, built and checked."""

    settings: Settings
    resolved: Resolved
    data: Data
    model: Embedder
    loss: Loss
    miner: Miner | None
    example: Tensor  # two of the model's inputs
    train_size: int | None  # of the training images, if they are smaller than the others
    inherits_head: bool

    @property
    def is_built_in(self) -> bool:
        """Whether the model can be built again from its description, without the user's code."""
        kinds = {type(self.settings.backbone), type(self.settings.head)} - {type(None)}
        ours = all(kind.__module__ in (Backbone.__module__, LinearHead.__module__) for kind in kinds)
        return ours and self.settings.head is not None and self.data.source.dataset is None


def build_experiment(settings: Settings, source: Source | None = None, download: bool = True) -> Experiment:
    """Meet every error that would keep training from starting. Without `download`, no weights are fetched."""
    torch.manual_seed(settings.run.seed)
    data = split(source or read(settings), settings)
    encoder, example = _encoder(settings, data, download)
    width = encoder.width if encoder else example.shape[1]
    head: Any
    head, head_dim = (None, None) if settings.head else _own_head(settings.config["head"], width)
    train_size = settings.data.train_size
    if encoder and train_size and train_size < (data.source.image_size or 0):
        encoder.probe(train_size, "data.train_size")
    else:
        train_size = None

    sizes = np.unique(data.parts["train"].labels, return_counts=True)[1]
    rows, held_out = int(sizes.sum()), len(data.splits.samples) - len(data.splits.train)
    machine = *hardware_of(settings.trainer), joblib.cpu_count()
    facts = Facts(rows, held_out, len(sizes), width, *machine, data.source.image_size, head_dim)
    resolved = resolve(settings, _with_backbone(facts, settings, encoder, train_size))

    if (backbone := settings.backbone) and encoder:
        backbone.freeze(encoder, resolved.train_blocks, resolved.drop_tokens, resolved.freeze_batch_norm)
    if settings.head:
        head = replace(settings.head, dim=resolved.dim).create(width)
    model = Embedder(encoder, head)
    inherits_head = False
    if parent := settings.run.init_from:
        inherits_head = inherit(model, Path(parent).expanduser())
        taken = "weights" if inherits_head else "backbone, but not the head,"
        data.notes.append(f"Starting from the {taken} of {parent}.")
    if resolved.max_steps and not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("Backbone and head are fixed, so nothing can learn. Set trainer.max_steps=0.")
    if settings.run.chunk_size:
        require_frozen_batch_norm(model.train())
    loss, miner = _method(settings, resolved, sizes)
    return Experiment(settings, resolved, data, model, loss, miner, example, train_size, inherits_head)


def _encoder(settings: Settings, data: Data, download: bool) -> tuple[Encoder | None, Tensor]:
    """The backbone with its pooling, and two of its inputs."""
    backbone, size = settings.backbone, data.source.image_size
    pooling = settings.head.pooling if settings.head else "native"
    samples, rows = data.parts.get("val", data.parts["train"]).take(slice(2)), np.arange(2)
    if backbone and size:
        encoder = backbone.encoder(pooling, size, settings.data.resize, download, settings.data.revision)
        return encoder, data.inputs(samples, encoder.spec.preprocessing).load(rows)
    example = data.inputs(samples).load(rows).cpu()
    if example.ndim != (2 if backbone is None else 4 if backbone.takes_images else example.ndim):
        need = "a backbone that takes them" if example.ndim > 2 else "backbone=none, or one of your own"
        raise InputError(f"The data set's inputs have shape {tuple(example.shape[1:])}, and need {need}.")
    # A data set's own transform has prepared these inputs, so they reach the network as they are.
    network = backbone.network(pooling, example.shape[-1], download) if backbone else None
    return CustomEncoder(network, pooling, example) if network else None, example


def _with_backbone(
    facts: Facts, settings: Settings, encoder: Encoder | None, train_size: int | None
) -> Facts:
    if not (settings.backbone and encoder):
        return facts
    facts = replace(
        facts,
        pretrained=not settings.backbone.from_scratch,
        partly_frozen=not all(weight.requires_grad for weight in encoder.parameters()),
        batch_norm=any(isinstance(part, nn.BatchNorm2d) for part in encoder.modules()),
    )
    if encoder.network.first_trained_block is None:
        return facts
    sizes = FrozenBlocks(encoder).bytes_each(train_size), FrozenBlocks(encoder).bytes_each()
    return replace(facts, transformer_blocks=len(blocks_of(encoder.network.body)), token_bytes=sizes)


def _own_head(node: Any, width: int) -> tuple[Any, int]:
    """The module, and the dimensions of its output."""
    head = build(filled_in(node, {"in_features": width}), "head")
    try:
        return head, infer(head, torch.ones(2, width), torch.float32).shape[1]
    except (RuntimeError, AttributeError, IndexError) as error:
        raise InputError(
            f"The head must be a torch.nn.Module from N × {width} features to N × D embeddings ({error})."
        ) from error


def _method(settings: Settings, resolved: Resolved, class_sizes: np.ndarray) -> tuple[Loss, Miner | None]:
    run, config = settings.run, resolved.config
    loss, node = as_loss(build(config["loss"], "loss")), config.get("miner")
    miner = as_miner(build(node, "miner")) if not isinstance(node, dict) or "_target_" in node else None
    needed = len(class_sizes), resolved.dim
    if loss.proxies is not None and (len(loss.proxies) < needed[0] or loss.proxies.shape[-1] != needed[1]):
        raise InputError(
            f"The loss's proxies have shape {tuple(loss.proxies.shape)}, but this run trains on {needed[0]} "
            f"classes with embeddings of {needed[1]} dimensions. Make the loss for those numbers."
        )
    if run.memory and not loss.takes_miner:
        raise PairingError("A cross-batch memory serves pair and triplet losses only. Set memory=0.")
    if miner and not loss.can_use(miner):
        raise PairingError("This loss takes no pairs or triplets from this miner. Leave the miner out.")
    if loss.takes_miner and class_sizes.max() < 2:
        raise InputError(
            "No training class has two images, so no anchor could have both a positive and a negative. "
            "Add images, or use loss=normalized_softmax."
        )
    pairs_by_class = config["choices"].get("sampler") == "class_balanced" and not run.memory
    if pairs_by_class and (miner or loss.takes_miner) and not 2 <= run.per_class < run.batch_size:
        raise InputError(
            f"A pair or triplet loss needs per_class from 2 to below batch_size, not {run.per_class}."
        )
    return loss, miner
