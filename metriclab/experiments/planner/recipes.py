"""Which recipe gains most in a given time. The coefficients come from trials on validation classes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from metriclab.experiments.planner.costs import Costs, Workload

PROBE_SIZE = 112
LEAST_STEPS = 10
_LEAST_SAMPLE = 256
_LAST_BLOCK_SAVES = 0.85  # of its work, since it computes the class token alone
_SETTINGS = {  # by a recipe's field
    "size": "data.image_size",
    "train_size": "data.train_size",
    "blocks": "backbone.train_blocks",
    "drop": "backbone.drop_tokens",
    "freeze_mlp": "backbone.freeze_mlp",
    "sample": "data.train_images",
}


@dataclass(frozen=True)
class Candidate:
    """A backbone, and what a probe has shown of it."""

    name: str
    seconds: float  # for a photo at PROBE_SIZE, once it is decoded
    score: float = 0.0  # whitened MAP@R, in %
    width: int = 0  # this and what follows: of a pretrained plain vision transformer
    depth: int = 0
    patch: int = 16
    prefix: int = 0  # tokens beside the patches

    def tokens(self, size: int, drop: float = 0.0) -> float:
        return self.prefix + (size // self.patch) ** 2 * (1 - drop)

    def block_seconds(self, size: int, drop: float = 0.0) -> float:
        """A forward pass of one photo through one block."""
        counts = self.tokens(size, drop), self.tokens(PROBE_SIZE)
        own, probed = (n * (1 + n / (2.4 * self.width)) for n in counts)  # attention grows with the square
        return self.seconds * own / probed / (self.depth - _LAST_BLOCK_SAVES)


# With no limit, time is counted as for DINOv2-small on one machine, so that only the data decides.
REFERENCE = Candidate("", 4.3e-3, 0, 384, 12, 14, 1)


@dataclass(frozen=True)
class Conditions:
    """The data and the machine."""

    work: Workload
    size: int  # what `data.image_size=auto` gives
    sizes: tuple[int, ...]  # that the backbone can take
    token_bytes: float  # the most that may be cached
    user_settings: Mapping[str, Any]  # by dotted name
    decode: float = 5e-4  # seconds for a photo
    middle_to_end: float = 0.7  # the probe's score in the middle of the network, over that at its end
    size_gain: float | None = None  # points of MAP@R for each doubling of the side, if a probe has told
    recheck: float = 0.0  # seconds that another size costs, for large photos must be reduced anew
    steps: int | None = None  # if the user set them
    batch_size: int = 32
    frozen: bool = False

    @property
    def domain_shift(self) -> float:
        """From 0, for photos like those of the pretraining, to 1."""
        return min(max((self.middle_to_end - 0.7) / 0.35, 0), 1) ** 2

    @property
    def most_epochs(self) -> float:
        return 4 + 26 * min(self.middle_to_end, 1)


@dataclass(frozen=True)
class Recipe:
    """One way to spend the time: a backbone, its sizes, and how much of it trains on how many photos."""

    backbone: Candidate
    size: int
    train_size: int
    sample: int  # of the training photos
    blocks: int = 0  # that train, of a transformer
    drop: float = 0.0
    freeze_mlp: bool = False

    def settings(self, work: Workload) -> dict[str, Any]:
        """By dotted name."""
        values = {name: getattr(self, field) for field, name in _SETTINGS.items()}
        values |= {"data.train_size": None} if self.train_size >= self.size else {}
        values |= {"data.train_images": None} if self.sample >= work.train else {}
        own = {name: value for name, value in values.items() if self.blocks or name.startswith("data.")}
        return {"backbone.name": self.backbone.name} | own

    def is_cached(self, given: Conditions) -> bool:
        net, held_out = self.backbone, given.work.val + given.work.test
        tokens = self.sample * net.tokens(self.train_size) + held_out * net.tokens(self.size)
        return 0 < self.blocks < net.depth and 2 * net.width * tokens <= given.token_bytes

    def costs(self, given: Conditions) -> Costs:
        """Estimated from the probe, to compare recipes by. The chosen one is then timed."""
        net, sizes, model = self.backbone, (self.train_size, self.size), 120 * self.backbone.seconds
        if self.blocks and not given.frozen:
            fixed = [given.decode + (net.depth - self.blocks) * net.block_seconds(size) for size in sizes]
            rest = [(self.blocks - _LAST_BLOCK_SAVES) * net.block_seconds(size) for size in sizes]
            passes = (self.blocks - _LAST_BLOCK_SAVES) * (2.7 if self.freeze_mlp else 3.4)
            trained = passes * net.block_seconds(self.train_size, self.drop)
            trained += self.blocks * net.seconds / 30  # the optimizer's step
        else:
            fixed, rest = [given.decode] * 2, [net.seconds * (size / PROBE_SIZE) ** 2 for size in sizes]
            trained = 3.4 * rest[0]
        whole = [lower + upper for lower, upper in zip(fixed, rest, strict=True)]
        if given.frozen:
            return Costs(whole[0], whole[1], 0, 0, 2e-3, model)
        if self.is_cached(given):
            return Costs(fixed[0], fixed[1], rest[0], rest[1], given.batch_size * trained, model)
        return Costs(0, 0, whole[0], whole[1], given.batch_size * (fixed[0] + trained), model)

    def workload(self, given: Conditions) -> Workload:
        return replace(given.work, train=self.sample, head_fit=head_fit_images(self.sample))

    def seconds(self, given: Conditions, steps: int) -> float:
        return self._preparation(given) + self.costs(given).total(self.workload(given), steps)

    def steps_within(self, given: Conditions, seconds: float) -> int:
        return self.costs(given).steps_within(self.workload(given), seconds - self._preparation(given))

    def _preparation(self, given: Conditions) -> float:
        """The seconds that the planner spends on timing this recipe, and on checking photos at its size."""
        return 300 * self.backbone.seconds + (0 if self.size == given.size else given.recheck)

    def gain(self, given: Conditions, steps: int) -> float:
        """The MAP@R to expect, in points, up to a constant."""
        shift, net, seen = given.domain_shift, self.backbone, max(steps, 1) * given.batch_size
        plenty = math.sqrt(min(given.work.train / 2000, 1))
        # Twice the photos gain almost nothing on birds, 2 points on cars and 6 on people. Repeats gain less.
        doublings = 0.58 * math.log2(min(self.sample, seen)) + 0.42 * math.log2(seen)
        gain = net.score + 5.5 * min(given.middle_to_end, 1.1) ** 1.3 * doublings
        gain += 1.5 * shift * math.log2(min(seen, 3000))  # a hundred steps leave much undone
        gain += 0.3 * math.log2(head_fit_images(self.sample))
        # Most of a larger size's gain comes from scoring at it, even where training was at three quarters.
        larger, shrunk = math.log2(self.size / PROBE_SIZE), math.log2(self.size / self.train_size)
        slope = 11 - 4 * shift if given.size_gain is None else given.size_gain
        gain += slope * (larger - 0.15 * shrunk - 0.35 * shrunk**2) - 3 * larger**2
        gain -= 6 * shift * (1 - plenty) * shrunk  # few photos cannot teach the network to bridge the sizes
        gain -= 8 * min(math.log2(self.train_size / PROBE_SIZE), 0) ** 2  # too few patches
        if not self.blocks:
            return gain
        gain += (1.5 + 2 * shift) * math.log2(net.width)  # a wider network learns more than its probe shows
        # Twice the blocks gain a point on cars and on a few hundred groceries, and 6 on thousands of people.
        gain += (0.8 + 5.7 * shift * plenty) * math.log2(self.blocks - _LAST_BLOCK_SAVES)
        gain += self.freeze_mlp * (1.4 * shift - 0.9)
        return gain - self.drop * plenty * (2.5 + 3 * shift) * math.sqrt(3 * self.blocks / net.depth)


def default_seconds(given: Conditions) -> float:
    """The time of a run with no limit: half as much again as `backbone=dinov2_small` takes by default."""
    size, rows = given.user_settings.get("data.image_size", given.size), given.work.train
    steps = min(max(8 * rows, 6400), 640_000) // given.batch_size if given.steps is None else given.steps
    usual = Recipe(REFERENCE, size, size, rows, *(() if given.frozen else (4, 0.5)))
    return 1.5 * usual.seconds(given, steps)


def head_fit_images(sample: int) -> int:
    return min(sample, max(384, min(sample // 4, 2048)))


def learning_rate(recipe: Recipe, given: Conditions, steps: int, batch_size: int) -> float:
    """For AdamW on a transformer. Near the pretraining, a longer run must not move the weights further."""
    lr = (2e-5 + 8e-5 * min(given.middle_to_end, 1.2) ** 1.5) * (1.7 if recipe.freeze_mlp else 1)
    lr *= (recipe.backbone.depth / 3 / recipe.blocks) ** 0.3 * (384 / recipe.backbone.width) ** 0.5
    lr *= (min(batch_size, 128) / 32) ** 0.5 * min(150 / max(steps, 1), 1) ** (
        0.4 - 0.25 * given.domain_shift
    )
    return float(f"{lr:.2g}")


def recipes(backbone: Candidate, given: Conditions) -> Iterator[Recipe]:
    """All that keep what the user set."""

    def options(field: str, usual: Any, unset: Any = None) -> Any:
        name = _SETTINGS[field]
        return [given.user_settings[name] or unset] if name in given.user_settings else usual

    rows, depth = given.work.train, 0 if given.frozen else backbone.depth
    samples = sorted({rows, *(n for cuts in range(40) if (n := int(rows * 0.7**cuts)) >= _LEAST_SAMPLE)})
    sixths = (1, 2, 3, 4) if given.user_settings.get("data.cache_tokens") else (1, 2, 3, 4, 6)
    savings = product(
        options("blocks", sorted({math.ceil(depth * count / 6) for count in sixths}), depth),
        options("drop", (0.0, 0.25, 0.5), 0.0),
        options("freeze_mlp", (False, True), False),
    )
    least = min(given.user_settings.get("data.train_size") or 0, max(given.sizes))
    sizes = options("size", [size for size in given.sizes if size >= least])
    for saving, size in product(savings if depth else [()], sizes):
        smaller = [each for each in given.sizes if 0.6 * size <= each < size and depth]
        for train_size, sample in product(
            options("train_size", [size, *smaller], size), options("sample", samples, rows)
        ):
            yield Recipe(backbone, size, min(train_size, size), min(sample, rows), *saving)


def best_recipe(candidates: list[Candidate], given: Conditions, seconds: float) -> tuple[Recipe, int]:
    """The recipe that gains most in `seconds`, and its steps. If none fits, the cheapest."""
    least = LEAST_STEPS if given.steps is None else given.steps
    fitting = []
    every = [recipe for backbone in candidates for recipe in recipes(backbone, given)]
    for recipe in every:
        if (steps := recipe.steps_within(given, seconds)) >= least:
            useful = max(100, given.most_epochs * recipe.sample / given.batch_size)
            fitting.append((recipe, int(min(steps, useful)) if given.steps is None else given.steps))
    if not fitting:
        return min(every, key=lambda recipe: recipe.seconds(given, least)), least
    return max(fitting, key=lambda pair: pair[0].gain(given, pair[1]))
