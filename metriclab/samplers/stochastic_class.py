"""Stochastic class-based hard example mining (Suh, Han, Kim and Lee, CVPR 2019)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from metriclab.errors import InputError
from metriclab.losses import Loss, NormalizedSoftmaxLoss, WeightedSum
from metriclab.mining.class_means import init_at_class_means
from metriclab.range_checks import require_choice
from metriclab.samplers.class_balanced import pad_with_repeats

Embed = Callable[[np.ndarray], Tensor]  # training rows to their embeddings, under the current model
_SIGNATURE_LOSS = partial(NormalizedSoftmaxLoss, scale=20.0)


def closest_first(anchors: Tensor, candidates: Tensor) -> np.ndarray:
    """Candidates in order of their largest similarity to any anchor. Ties go to the lower row."""
    return (candidates @ anchors.T).amax(1).argsort(descending=True, stable=True).cpu().numpy()


class StochasticClassSampler:
    """Chooses each batch from the whole training set, around one anchor class.

    With η = `per_class` and K = batch size / η:
    1. Draw an anchor class, η of its images, and α from `alphas`.
    2. Class pool: the α(K − 1) other classes whose signatures are closest to an anchor.
    3. Instance pool: among those classes' images, the ones closest to an anchor, `beta` times as many as
       the batch has num_others for. `beta=None` skips this stage.
    4. The batch is the anchors plus uniform draws from the instance pool.

    With `features="fresh"`, the images compared are embedded anew. With `"bank"`, each image's latest
    embedding stands in: every trained batch updates the bank for free, and every `refresh_every` steps one
    batch of the stalest images is embedded again. The paper's form is fresh features, `lag=1`, and a
    signature loss with scale 1 and weight 1.

    Pass the class, or a `functools.partial` of it, as `MetricDataModule`'s `sampler`.

    Args:
        labels: The training set's class numbers.
        batch_size: Over all devices.
        per_class: η.
        seed: For the draws.
        features: "bank" or "fresh".
        alphas: The choices for α.
        beta: The instance pool's size, or None for no cut.
        refresh_every: Steps between refreshes of the bank.
        lag: Batch t is chosen from the model after step t − `lag`, so that workers can load it meanwhile.
        signature_loss: Makes the loss that learns the signatures, from the numbers of classes and dimensions.
            The default is a normalized softmax at scale 20. A loss's own proxies serve instead.
        signature_weight: Its weight beside the main loss.
    """

    def __init__(
        self,
        labels: np.ndarray,
        batch_size: int,
        per_class: int = 4,
        seed: int = 0,
        features: Literal["bank", "fresh"] = "bank",
        alphas: Sequence[int] = (3, 4, 5),
        beta: float | None = 5.0,
        refresh_every: int = 5,
        lag: int = 2,
        signature_loss: Callable[[int, int], Loss] = _SIGNATURE_LOSS,
        signature_weight: float = 0.1,
    ) -> None:
        sizes = np.bincount(labels)
        require_choice("features", features, ("bank", "fresh"))
        if not 1 <= per_class <= batch_size // 2:
            raise InputError(f"The sampler's per_class must be from 1 to batch_size / 2, not {per_class}.")
        if min([*alphas, 1 if beta is None else beta, refresh_every, lag]) < 1 or not alphas:
            raise InputError("The sampler's alphas, beta, refresh_every and lag must be 1 or more.")
        self.labels, self.sizes = labels, sizes
        self.members = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
        self.anchor_classes = np.flatnonzero(sizes >= min(2, sizes.max()))  # an anchor needs a positive
        self.batch_size, self.seed, self.features, self.per_class = batch_size, seed, features, per_class
        self.alphas, self.beta, self.refresh_every, self.lag = tuple(alphas), beta, refresh_every, lag
        self.signature_loss, self.signature_weight = signature_loss, signature_weight
        self.bank = torch.empty(0)
        self.last_chosen = np.full(len(labels), -1)

    def connect(self, embed: Embed, loss: Loss) -> Loss:
        """Take a way to embed training rows, and return the loss to train with: one that has signatures."""
        self.embed = lambda rows: normalize(embed(rows).float())
        if loss.proxies is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                term = self.signature_loss(len(self.sizes), embed(np.arange(1)).shape[1])
            loss = WeightedSum({"main": loss, "signature": term}, {"signature": self.signature_weight})
        assert loss.proxies is not None
        self.signatures = loss.proxies
        return loss

    @torch.no_grad()
    def __call__(self, step: int) -> np.ndarray:
        """The batch's rows and, when the bank is due, a second line of rows to embed and `observe`."""
        if self.last_chosen.max() < 0:  # on the first call; random signatures would mine at random
            embeddings = self.embed(np.arange(len(self.labels)))
            init_at_class_means(self.signatures, embeddings, torch.from_numpy(self.labels))
            self.bank = embeddings if self.features == "bank" else self.bank
        self.bank = self.bank.to(self.signatures.device)
        lookup = self.embed if self.features == "fresh" else lambda rows: self.bank[torch.from_numpy(rows)]
        random = np.random.default_rng([self.seed, step])
        anchor_class = random.choice(self.anchor_classes)
        anchors = random.permutation(self.members[anchor_class])[: self.per_class]
        anchor_embeddings, num_others = lookup(anchors), self.batch_size - len(anchors)

        classes = self.class_pool(anchor_embeddings, anchor_class, random.choice(self.alphas), num_others)
        pool = self.instance_pool(anchor_embeddings, classes, num_others, lookup)
        batch = np.concatenate([anchors, random.permutation(pool)[:num_others]])
        batch = pad_with_repeats(batch, self.sizes[self.labels[batch]], self.batch_size, step)

        self.last_chosen[batch] = step
        if self.features == "fresh" or (step + 1) % self.refresh_every:
            return batch[None]
        stalest = np.resize(np.argsort(self.last_chosen, kind="stable"), self.batch_size)
        self.last_chosen[stalest] = step
        return np.stack([batch, stalest])

    def class_pool(self, anchors: Tensor, anchor_class: int, alpha: int, num_others: int) -> np.ndarray:
        order = closest_first(anchors, normalize(self.signatures[: len(self.sizes)].float()))
        order = order[order != anchor_class]
        to_fill_the_batch = int(np.searchsorted(self.sizes[order].cumsum(), num_others)) + 1
        return order[: max(alpha * (self.batch_size // self.per_class - 1), to_fill_the_batch)]

    def instance_pool(
        self, anchors: Tensor, classes: np.ndarray, num_others: int, lookup: Embed
    ) -> np.ndarray:
        rows = np.sort(np.concatenate([self.members[label] for label in classes]))
        if self.beta is None:
            return rows
        return rows[closest_first(anchors, lookup(rows))[: int(self.beta * num_others)]]

    def observe(self, rows: np.ndarray, embeddings: Tensor) -> None:
        if self.features == "bank":
            rows, first = np.unique(rows, return_index=True)  # writing one row twice is a race
            self.bank[torch.from_numpy(rows)] = normalize(embeddings[torch.from_numpy(first)].float())

    def state_dict(self) -> dict[str, Tensor]:
        return {"bank": self.bank, "last_chosen": torch.from_numpy(self.last_chosen)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.bank, self.last_chosen = state["bank"], state["last_chosen"].numpy()
