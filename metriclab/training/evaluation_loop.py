"""Collects the embeddings of a validation or test loop, and scores them once, over all devices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from metriclab.errors import InputError
from metriclab.mining.distance import Distance
from metriclab.models.datasets import Labelled, groups_of
from metriclab.training.distributed import Rank
from metriclab.training.health import require_healthy


class HeldOutEmbeddings:
    """Collects the embeddings and labels of a validation or test loop, until `score` takes them."""

    def __init__(self) -> None:
        self.embeddings: list[Tensor] = []
        self.labels: list[Any] = []
        self.scored: Tensor | None = None  # the last embeddings to be scored, of all devices

    def add(self, embeddings: Tensor, labels: Any) -> None:
        if not isinstance(embeddings, Tensor):
            raise InputError(f"The model must return N × D embeddings, not a {type(embeddings).__name__}.")
        self.embeddings.append(embeddings.detach().float())
        self.labels += labels.flatten().tolist() if isinstance(labels, Tensor) else labels

    def score(
        self, trainer: Trainer, loader: Any, evaluate: Callable[..., dict], distance: Distance | None
    ) -> dict[str, Any]:
        """The scores of what was added since the last call. A sanity check or `fast_dev_run` gets none."""
        pieces, labels, self.embeddings, self.labels = self.embeddings, self.labels, [], []
        if not pieces or trainer.sanity_checking or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return {}
        loaders = loader.values() if isinstance(loader, dict) else loader
        if isinstance(loader, list | tuple | dict) and all(hasattr(each, "dataset") for each in loaders):
            loader, *others = loaders
            if others:
                raise InputError("MetricModule scores one loader at a time. Give the Trainer each in turn.")
        embeddings, rank, sampler = torch.cat(pieces), Rank.of(trainer), getattr(loader, "sampler", None)
        in_order = isinstance(sampler, SequentialSampler)
        if isinstance(sampler, DistributedSampler):
            # That sampler deals the rows out in turn, and pads the last round with repeats.
            shards, shard_labels = zip(*rank.all_gather((embeddings.cpu(), labels)), strict=True)
            embeddings = torch.stack(shards, 1).flatten(0, 1)[: len(sampler.dataset)].to(rank.device)  # type: ignore[arg-type]
            labels = [label for turn in zip(*shard_labels, strict=True) for label in turn][: len(embeddings)]
            in_order = sampler.dataset is loader.dataset and not sampler.shuffle
        self.scored = require_healthy(embeddings, trainer.global_step).cpu()
        columns = {}
        for name in ("groups", "cameras"):
            if (ids := groups_of(getattr(loader, "dataset", None), name)) is not None:
                if not in_order:
                    raise InputError(
                        f"A data set with {name} is scored in order. Leave out shuffle and sampler."
                    )
                columns[name] = ids[: len(labels)]
        if "cameras" in columns and isinstance(loader.dataset, Labelled):
            labels = loader.dataset.classes[labels].tolist()  # junk and distractors are known by their names
        between = distance and on_arrays(distance, rank.device)
        return rank.on_rank_zero(lambda: evaluate(embeddings, labels, distance=between, **columns))


def on_arrays(distance: Distance, device: torch.device) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`distance` as the evaluator calls it."""

    @torch.no_grad()
    def between(*sides: np.ndarray) -> np.ndarray:
        values = distance(*(torch.tensor(side, dtype=torch.float32, device=device) for side in sides))
        return (-values if getattr(distance, "is_inverted", False) else values).cpu().numpy()

    return between
