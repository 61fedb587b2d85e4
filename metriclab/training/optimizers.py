"""AdamW and SGD, with one rate each for the backbone, the head and the loss's weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import nn

from metriclab.errors import InputError

Rate = float | Literal["auto"]


@dataclass(frozen=True)
class AdamW:
    lr: Rate = "auto"
    head_lr: Rate = "auto"
    loss_lr: Rate = "auto"
    weight_decay: float = 1e-4
    warmup: float = 0.05
    schedule: Literal["cosine", "constant"] = "cosine"
    rate_factor: ClassVar[float] = 1.0  # on the `auto` rates, which are AdamW's

    def __post_init__(self) -> None:
        for name in ("lr", "head_lr", "loss_lr", "weight_decay"):
            if (value := getattr(self, name)) != "auto" and not 0 <= value < math.inf:
                raise InputError(f"optimizer.{name} must be 0 or more, not {value}.")
        if not 0 <= self.warmup < 1:
            raise InputError(
                f"optimizer.warmup is a share of the steps, from 0 to below 1, not {self.warmup}."
            )

    def settled(self, encoder: nn.Module | None, from_scratch: bool) -> Self:
        """These settings with a number for each `auto`. `encoder` is None when only the head trains."""
        if encoder is None:
            usual = 5e-4
        elif from_scratch:
            usual = 3e-3
        else:  # transformers forget their pretraining at lower rates than convolutional networks do
            convolutional = any(isinstance(part, nn.BatchNorm2d) for part in encoder.modules())
            whole = all(parameter.requires_grad for parameter in encoder.parameters())
            usual = 5e-5 if convolutional else 2e-5 if whole else 4e-5
        lr = usual * self.rate_factor if self.lr == "auto" else self.lr
        return replace(
            self,
            lr=lr,
            head_lr=lr if self.head_lr == "auto" else self.head_lr,
            loss_lr=1e-2 * self.rate_factor if self.loss_lr == "auto" else self.loss_lr,
        )

    def create(self, network: nn.Module, head: nn.Module, loss: nn.Module) -> torch.optim.Optimizer:
        in_head = set(head.parameters())
        groups: dict[tuple[Rate, float], list[nn.Parameter]] = {}
        for parameter in network.parameters():
            rate = self.head_lr if parameter in in_head else self.lr
            decay = self.weight_decay if parameter.ndim > 1 else 0.0  # not on biases and norms' gains
            groups.setdefault((rate, decay), []).append(parameter)
        groups.setdefault((self.loss_lr, 0.0), []).extend(loss.parameters())
        return self._optimizer(
            [
                {"params": trained, "lr": rate, "peak_lr": rate, "weight_decay": decay}
                for (rate, decay), parameters in groups.items()
                if (trained := [parameter for parameter in parameters if parameter.requires_grad])
            ]
        )

    def share_of_peak(self, step: int, max_steps: int) -> float:
        """Linear warm-up, then the schedule. `step` counts from 0."""
        warm = math.ceil(self.warmup * max_steps)
        if step < warm:
            return (step + 1) / (warm + 1)
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (step - warm) / (max_steps - warm))) / 2

    def _optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, fused=True)


@dataclass(frozen=True)
class SGD(AdamW):
    momentum: float = 0.9
    rate_factor: ClassVar[float] = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.momentum < 1:
            raise InputError(f"optimizer.momentum must be from 0 to below 1, not {self.momentum}.")

    def _optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.momentum)
