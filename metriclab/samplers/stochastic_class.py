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
    """Hard batches from the whole training set, around one anchor class (Suh, Han, Kim and Lee, 2019).

    Use it when many classes look alike, so that a random batch holds few hard negatives. Each class has a
    learned unit vector, its signature. With η = `per_class` and K = `batch_size` / η, a batch is chosen in
    four stages.

    1. Draw an anchor class, η of its images, and α from `alphas`.
    2. The class pool is the α(K − 1) other classes whose signatures are closest to an anchor.
    3. The instance pool is those classes' images that are closest to an anchor.
    4. The batch is the anchors plus uniform draws from the instance pool.

    The paper's form is `features="fresh"`, `lag=1`, and a signature loss with scale 1 and weight 1. Pass the
    class, or a `functools.partial` of it, as the `sampler` of `MetricDataModule`, which connects it to the
    model.

    Args:
        labels: The training set's N class numbers, from 0 to C − 1.
        batch_size: The rows in a batch, over all devices.
        per_class: η, the number of anchors, from 1 to `batch_size` / 2. Defaults to 4.
        seed: For the draws. Defaults to 0.
        features: With "fresh", the images compared are embedded anew at each step. With "bank", each image's
            latest embedding stands in, and every trained batch updates the bank. Defaults to "bank".
        alphas: The choices for α, each at least 1. Defaults to (3, 4, 5).
        beta: The instance pool has this many times the images that the batch has room for, at least 1. None
            skips stage 3. Defaults to 5.0.
        refresh_every: Once in this many steps, a batch of the bank's stalest images is embedded again.
            Defaults to 5.
        lag: Batch t is chosen from the model after step t − `lag`, so that workers can load it meanwhile.
            Defaults to 2.
        signature_loss: Makes the loss that learns the signatures, from the numbers of classes and dimensions.
            If the main loss has proxies, they serve instead. Defaults to a `NormalizedSoftmaxLoss` at scale
            20.
        signature_weight: The weight of that loss beside the main one. Defaults to 0.1.

    Raises:
        InputError: If a setting is out of range.

    Examples:
        >>> import numpy as np
        >>> import torch
        >>> from metriclab.losses import WeightedTripletLoss
        >>> from metriclab.samplers import StochasticClassSampler
        >>> labels, embeddings = np.arange(60) // 6, torch.randn(60, 8)
        >>> sampler = StochasticClassSampler(labels, batch_size=12)
        >>> loss = sampler.connect(lambda rows: embeddings[rows], WeightedTripletLoss())
        >>> list(loss.terms), sampler(0).shape
        (['main', 'signature'], (1, 12))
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
        """Attach the sampler to the model, before the first batch.

        Args:
            embed: A function from n training rows to their n × D embeddings under the current model.
            loss: The main loss.

        Returns:
            The loss to train with, which is `loss` if it has proxies, or else its sum with the signature
                loss.
        """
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
        """Choose a batch. The first call embeds the training set, to start the signatures at class means.

        When the bank is due for a refresh, a second line holds rows to embed and pass to `observe`.

        Args:
            step: The batch's number, from 0 and in order.

        Returns:
            Row indices, of shape 1 × `batch_size` or 2 × `batch_size`. The first line is the batch.
        """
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
        """Find the classes whose signatures are closest to an anchor (stage 2).

        Args:
            anchors: The η × D unit embeddings of the anchors.
            anchor_class: Their class, which is left out.
            alpha: α.
            num_others: How many images the batch needs beside the anchors. The pool grows until it has that
                many.

        Returns:
            Class numbers, the closest first.
        """
        order = closest_first(anchors, normalize(self.signatures[: len(self.sizes)].float()))
        order = order[order != anchor_class]
        to_fill_the_batch = int(np.searchsorted(self.sizes[order].cumsum(), num_others)) + 1
        return order[: max(alpha * (self.batch_size // self.per_class - 1), to_fill_the_batch)]

    def instance_pool(
        self, anchors: Tensor, classes: np.ndarray, num_others: int, lookup: Embed
    ) -> np.ndarray:
        """Find the images of some classes that are closest to an anchor (stage 3).

        Args:
            anchors: The η × D unit embeddings of the anchors.
            classes: The class pool.
            num_others: How many images the batch needs beside the anchors.
            lookup: A function from rows to their unit embeddings.

        Returns:
            Up to `beta` × `num_others` rows, or all rows of those classes if `beta` is None.
        """
        rows = np.sort(np.concatenate([self.members[label] for label in classes]))
        if self.beta is None:
            return rows
        return rows[closest_first(anchors, lookup(rows))[: int(self.beta * num_others)]]

    def observe(self, rows: np.ndarray, embeddings: Tensor) -> None:
        """Update the bank with a batch's embeddings.

        Args:
            rows: B rows of the training set.
            embeddings: Their B × D embeddings, detached.
        """
        if self.features == "bank":
            rows, first = np.unique(rows, return_index=True)  # writing one row twice is a race
            self.bank[torch.from_numpy(rows)] = normalize(embeddings[torch.from_numpy(first)].float())

    def state_dict(self) -> dict[str, Tensor]:
        """Return the bank and the step at which each row was last chosen, for a checkpoint."""
        return {"bank": self.bank, "last_chosen": torch.from_numpy(self.last_chosen)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        self.bank, self.last_chosen = state["bank"], state["last_chosen"].numpy()
