"""Collects the embeddings of a validation or test loop, and scores them once, over all devices."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from metriclab.errors import InputError
from metriclab.mining.distance import Distance
from metriclab.training.health import require_sound
from metriclab.training.ranks import Rank


class HeldOutEmbeddings:
    def __init__(self) -> None:
        self.embeddings: list[Tensor] = []
        self.labels: list[Any] = []

    def add(self, embeddings: Tensor, labels: Any) -> None:
        self.embeddings.append(embeddings.detach().float())
        self.labels += labels.tolist() if isinstance(labels, Tensor) else labels

    def score(
        self,
        trainer: Trainer,
        loader: Any,
        evaluate: Callable[..., dict[str, Any]],
        distance: Distance | None,
    ) -> dict[str, Any]:
        """The scores of what was added since the last call. A few batches, to try the code, get none."""
        pieces, labels, self.embeddings, self.labels = self.embeddings, self.labels, [], []
        if not pieces or trainer.sanity_checking or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return {}
        if isinstance(loader, list | tuple | dict):
            raise InputError("MetricModule scores one loader at a time. Give each to trainer.test in turn.")
        embeddings, rank, dataset = torch.cat(pieces), Rank.of(trainer), getattr(loader, "dataset", None)
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            # That sampler deals the rows out in turn, and pads the last round with repeats.
            shares, names = zip(*rank.everyone((embeddings.cpu(), labels)), strict=True)
            embeddings = torch.stack(shares, 1).flatten(0, 1)[: len(loader.dataset)].to(rank.device)
            labels = [label for turn in zip(*names, strict=True) for label in turn][: len(embeddings)]
        require_sound(embeddings, trainer.global_step)
        groups = getattr(dataset, "groups", None)
        groups = None if groups is None else groups[: len(labels)]
        between = distance and on_arrays(distance, rank.device)
        return rank.first_does(lambda: evaluate(embeddings, labels, groups=groups, distance=between))


def on_arrays(distance: Distance, device: torch.device) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`distance` as the evaluator calls it."""

    @torch.no_grad()
    def between(*sides: np.ndarray) -> np.ndarray:
        values = distance(*(torch.tensor(side, dtype=torch.float32, device=device) for side in sides))
        return (-values if getattr(distance, "is_inverted", False) else values).cpu().numpy()

    return between
