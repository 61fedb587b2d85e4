"""The `trainer` settings, and the Lightning trainer and processes that they describe."""

import logging
import os
import warnings
from dataclasses import dataclass
from typing import Literal

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from metriclab.errors import InputError
from metriclab.models.precision import Precision, compute_dtype
from metriclab.training.ranks import Rank

_PRECISIONS: dict[torch.dtype, Literal["32-true", "16-mixed", "bf16-mixed"]] = {
    torch.float32: "32-true",
    torch.float16: "16-mixed",
    torch.bfloat16: "bf16-mixed",
}


@dataclass(frozen=True)
class TrainerSettings:
    max_steps: int | Literal["auto"] = "auto"
    val_every: int | Literal["auto"] = "auto"
    log_every: int = 10
    checkpoint_minutes: float = 2.0
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Precision = "auto"
    sync_batch_norm: bool = False
    workers: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        least = {"max_steps": 0, "val_every": 1, "log_every": 1, "checkpoint_minutes": 0}
        for name, bound in (least | {"devices": 1, "num_nodes": 1, "workers": 0}).items():
            if (value := getattr(self, name)) != "auto" and value < bound:
                raise InputError(f"trainer.{name} must be {bound} or more, not {value}.")
        kind = self.device_type
        if kind != "cpu" and self.devices > (found := torch.get_device_module(kind).device_count()):
            raise InputError(f"trainer.devices={self.devices}, but this machine has {found} {kind} devices.")
        if self.sync_batch_norm and kind != "cuda":
            raise InputError("trainer.sync_batch_norm needs CUDA GPUs.")
        if self.num_nodes > 1 and not TorchElasticEnvironment.detect():
            raise InputError(
                "trainer.num_nodes above 1 needs the run to be started by torchrun on each node."
            )

    @property
    def device_type(self) -> str:
        if self.accelerator not in ("auto", "gpu"):
            return self.accelerator
        if torch.backends.mps.is_available():
            return "mps"
        return "cuda" if torch.cuda.is_available() or self.accelerator == "gpu" else "cpu"

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes

    @property
    def loader_workers(self) -> int:
        if self.workers != "auto":
            return self.workers
        # On a CPU, workers would only take cores from the network.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return 0 if self.device_type == "cpu" else min(8, max(1, cores // self.devices - 1))

    def launch(self) -> tuple[Trainer, Rank]:
        """Join the run's other processes now, so that they share the work before training as well."""
        _silence_lightning()
        launched_by_torchrun = TorchElasticEnvironment.detect()
        if launched_by_torchrun and (started := int(os.environ["WORLD_SIZE"])) != self.processes:
            raise InputError(
                f"torchrun started {started} processes; set trainer.devices and trainer.num_nodes to match."
            )
        dtype = compute_dtype(self.precision, torch.device(self.device_type))
        if dtype == torch.float16 and self.device_type == "cpu":
            dtype = torch.bfloat16  # Lightning trains in that instead, and scoring must agree
        trainer = Trainer(
            accelerator=self.device_type,
            devices=self.devices,
            num_nodes=self.num_nodes,
            # A static graph lets DDP pass over weights that a pooling leaves unused.
            strategy=DDPStrategy(broadcast_buffers=False, static_graph=True)
            if self.processes > 1
            else "auto",
            # Under SLURM, Lightning would otherwise expect one task per device and requeue on its own.
            plugins=[TorchElasticEnvironment() if launched_by_torchrun else LightningEnvironment()],
            precision=_PRECISIONS[dtype],
            max_epochs=1,
            use_distributed_sampler=False,
            barebones=True,
        )
        # Lightning's SIGTERM handler saves nothing, exits with 0, and calls a collective on one rank alone.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        if launcher := trainer.strategy.launcher:
            launcher.launch(trainer.strategy.setup_environment)
        return trainer, Rank(trainer.strategy.root_device, dtype, trainer.global_rank, trainer.world_size)


def _silence_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=name)
