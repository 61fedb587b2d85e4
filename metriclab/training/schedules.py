"""Learning-rate schedules that start with a linear warm-up. Each makes a scheduler from an optimizer."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from metriclab.range_checks import require_count, require_positive


def cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Warm up linearly, then lower the learning rate to zero along half a cosine.

    Args:
        optimizer: Its learning rates are the peaks of the schedule.
        total_steps: The run's number of optimizer steps.
        warmup: The fraction of `total_steps` that the warm-up takes. Defaults to 0.05.

    Returns:
        A scheduler to advance after each optimizer step.

    Examples:
        >>> import torch
        >>> from metriclab.training.schedules import cosine
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        >>> scheduler = cosine(optimizer, total_steps=5, warmup=0.2)
        >>> [round(scheduler.lr_lambdas[0](step), 2) for step in range(5)]  # factors on the learning rate
        [0.5, 1.0, 0.85, 0.5, 0.15]
    """
    warmup_steps = math.ceil(warmup * total_steps)
    decay_steps = max(total_steps - warmup_steps, 1)
    return _with_warmup(
        optimizer,
        warmup_steps,
        lambda step: (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2,
    )


def constant(optimizer: Optimizer, total_steps: int, warmup: float = 0.05) -> LambdaLR:
    """Warm up linearly, then keep the learning rate constant.

    Args:
        optimizer: Its learning rates are the peaks of the schedule.
        total_steps: The run's number of optimizer steps.
        warmup: The fraction of `total_steps` that the warm-up takes. Defaults to 0.05.

    Returns:
        A scheduler to advance after each optimizer step.

    Examples:
        >>> import torch
        >>> from metriclab.training.schedules import constant
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        >>> scheduler = constant(optimizer, total_steps=5, warmup=0.2)
        >>> [round(scheduler.lr_lambdas[0](step), 2) for step in range(5)]  # factors on the learning rate
        [0.5, 1.0, 1.0, 1.0, 1.0]
    """
    return _with_warmup(optimizer, math.ceil(warmup * total_steps), lambda step: 1.0)


def step_decay(
    optimizer: Optimizer, total_steps: int, step_size: int, gamma: float = 0.1, warmup: float = 0.05
) -> LambdaLR:
    """Warm up linearly, and multiply the learning rate by `gamma` every `step_size` steps.

    Args:
        optimizer: Its learning rates are the peaks of the schedule.
        total_steps: The run's number of optimizer steps.
        step_size: The steps between decays, counted from the start of the warm-up.
        gamma: The factor, above 0. Defaults to 0.1.
        warmup: The fraction of `total_steps` that the warm-up takes. Defaults to 0.05.

    Returns:
        A scheduler to advance after each optimizer step.

    Raises:
        InputError: If `step_size` or `gamma` is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.training.schedules import step_decay
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        >>> scheduler = step_decay(optimizer, total_steps=5, step_size=2, warmup=0)
        >>> [round(scheduler.lr_lambdas[0](step), 2) for step in range(5)]  # factors on the learning rate
        [1.0, 1.0, 0.1, 0.1, 0.01]
    """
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
    """Warm up linearly, and multiply the learning rate by `gamma` every `epochs` epochs.

    Args:
        optimizer: Its learning rates are the peaks of the schedule.
        total_steps: The run's number of optimizer steps.
        steps_per_epoch: The optimizer's steps in an epoch.
        epochs: The epochs between decays, counted from the start of the warm-up. Defaults to 10.
        gamma: The factor, above 0. Defaults to 0.5.
        warmup: The fraction of `total_steps` that the warm-up takes. Defaults to 0.05.

    Returns:
        A scheduler to advance after each optimizer step.

    Raises:
        InputError: If `epochs` or `gamma` is out of range.

    Examples:
        >>> import torch
        >>> from metriclab.training.schedules import epoch_decay
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        >>> scheduler = epoch_decay(optimizer, total_steps=5, steps_per_epoch=2, epochs=1, warmup=0)
        >>> [round(scheduler.lr_lambdas[0](step), 2) for step in range(5)]  # factors on the learning rate
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    size = require_count("scheduler.epochs", epochs) * steps_per_epoch
    return step_decay(optimizer, total_steps, size, gamma, warmup)


def _with_warmup(optimizer: Optimizer, warmup_steps: int, factor: Callable[[int], float]) -> LambdaLR:
    return LambdaLR(
        optimizer, lambda step: (step + 1) / (warmup_steps + 1) if step < warmup_steps else factor(step)
    )
