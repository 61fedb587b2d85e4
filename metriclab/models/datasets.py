"""Between torch's data sets, which give one item at a time, and `Inputs`, which give a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from metriclab.data.samples import factorize
from metriclab.errors import InputError
from metriclab.models.batches import Inputs
from metriclab.models.seeding import generators_restored, seed_generators


class Labelled(Dataset):
    """`inputs` as a data set of `(input, class number)`, which loads a whole batch at once."""

    def __init__(
        self,
        inputs: Inputs,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        cameras: np.ndarray | None = None,
    ) -> None:
        self.inputs, self.groups, self.cameras = inputs, groups, cameras
        self.classes, self.labels = factorize(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.inputs.load(np.array([row]))[0], int(self.labels[row])

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        return self.inputs.load(np.array(rows)), torch.from_numpy(self.labels[rows])

    @staticmethod
    def collate(batch: Any) -> Any:
        return batch


@dataclass(frozen=True)
class Items:
    """The inputs of any data set of `(input, label)`. Its random transforms follow each row's seed."""

    dataset: Dataset

    def load(self, rows: np.ndarray, seeds: Sequence[Sequence[int]] | None = None) -> Any:
        base, indices = _unwrap_subsets(self.dataset, rows)
        if type(base) is TensorDataset:  # nothing is random, and seeding would take longer than the step
            return _require_pair(base.tensors)[0][torch.from_numpy(indices)]
        inputs = []
        with generators_restored():
            for row, seed in zip(rows.tolist(), rows[:, None] if seeds is None else seeds, strict=True):
                seed_generators(seed)
                inputs.append(_require_pair(self.dataset[row])[0])
        try:
            return default_collate(inputs)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"The data set's inputs cannot be stacked ({error}). Give it a transform that ends in "
                "tensors of one shape."
            ) from error


def labels_of(dataset: Any) -> np.ndarray:
    """Each row's label, without loading the inputs if the data set lists them."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise InputError(f"Give a map-style data set with rows in it, not this {type(dataset).__name__}.")
    base, rows = _unwrap_subsets(dataset, np.arange(len(dataset)))
    if type(base) is ConcatDataset:
        return np.concatenate([labels_of(part) for part in base.datasets])[rows]
    if (labels := _listed_labels(base)) is not None:
        labels = labels[rows]
    else:
        with generators_restored():
            labels = np.asarray([_on_cpu(_require_pair(dataset[row])[1]) for row in range(len(dataset))])
    if labels.shape[1:] not in ((), (1,)):
        raise InputError(f"Each row needs one label, and these have shape {labels.shape[1:]}.")
    for row, label in enumerate(labels.ravel().tolist() if labels.dtype.kind in "fO" else ()):
        if label is None or label != label:
            raise InputError(f"Row {row} of the data set has the label {label}. Label it, or leave it out.")
    return labels.ravel()


def groups_of(dataset: Any, name: str = "groups") -> np.ndarray | None:
    """Each row's entry in the `groups` or `cameras` of a data set, or of the one that it is a subset of."""
    if (groups := getattr(dataset, name, None)) is None and isinstance(dataset, Subset):
        groups = groups_of(dataset.dataset, name)
        return None if groups is None else groups[np.asarray(dataset.indices)]
    if groups is not None and np.shape(groups) != (len(dataset),):
        raise InputError(f"The data set's {name} need one entry for each of its {len(dataset):,} rows.")
    return None if groups is None else np.asarray(_on_cpu(groups))


def _unwrap_subsets(dataset: Any, rows: np.ndarray) -> tuple[Any, np.ndarray]:
    """The data set under any plain subsets, and where `rows` are in it."""
    while isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        dataset, rows = dataset.dataset, np.array([int(dataset.indices[row]) for row in rows.tolist()])
    return dataset, rows


def _listed_labels(dataset: Any) -> np.ndarray | None:
    if type(dataset) is TensorDataset:
        return _require_pair(dataset.tensors)[1].cpu().numpy()
    labels = np.asarray(_on_cpu(getattr(dataset, "targets", getattr(dataset, "labels", None))))
    if labels.shape not in ((len(dataset),), (len(dataset), 1)):
        return None
    relabel = getattr(dataset, "target_transform", None)
    return np.asarray([relabel(label) for label in labels.tolist()]) if relabel else labels


def _on_cpu(values: Any) -> Any:
    return values.cpu() if isinstance(values, Tensor) else values


def _require_pair(item: Any) -> Sequence[Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        found = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"A data set must give (input, label), and this one gives {found}.")
    return item
