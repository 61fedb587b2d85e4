"""Learning-rate schedules that start with a linear warm-up. Each makes a scheduler from an optimizer."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from metriclab.range_checks import require_count, require_positive


def cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Warm up for the fraction `warmup` of `total_steps`, then fall to zero along half a cosine."""
    warmup_steps = math.ceil(warmup * total_steps)
    decay_steps = max(total_steps - warmup_steps, 1)
    return _with_warmup(
        optimizer,
        warmup_steps,
        lambda step: (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2,
    )


def constant(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Warm up for the fraction `warmup` of `total_steps`, then stay."""
    return _with_warmup(optimizer, math.ceil(warmup * total_steps), lambda step: 1.0)


def step_decay(
    optimizer: Optimizer, total_steps: int, step_size: int, gamma: float = 0.1, warmup: float = 0.05
) -> LambdaLR:
    """Warm up for the fraction `warmup` of `total_steps`, and multiply by `gamma` every `step_size` steps."""
    size, factor = require_count("scheduler.step_size", step_size), require_positive("scheduler.gamma", gamma)
    return _with_warmup(optimizer, math.ceil(warmup * total_steps), lambda step: factor ** (step // size))


def epoch_decay(
    optimizer: Optimizer,
    total_steps: int,
    steps_per_epoch: int,
    epochs: int = 10,
    gamma: float = 0.5,
    warmup: float = 0.05,
) -> LambdaLR:
    """Warm up for the fraction `warmup` of `total_steps`, and multiply by `gamma` every `epochs` epochs."""
    size = require_count("scheduler.epochs", epochs) * steps_per_epoch
    return step_decay(optimizer, total_steps, size, gamma, warmup)


def _with_warmup(optimizer: Optimizer, warmup_steps: int, factor: Callable[[int], float]) -> LambdaLR:
    return LambdaLR(
        optimizer, lambda step: (step + 1) / (warmup_steps + 1) if step < warmup_steps else factor(step)
    )
