"""What a run computes on, and how its processes find each other."""

import os

import torch
from torch import distributed

from metriclab.errors import InputError
from metriclab.experiments.processes import is_launched
from metriclab.experiments.sections import TrainerSettings
from metriclab.models.precision import compute_dtype
from metriclab.training.distributed import Rank


def hardware_of(settings: TrainerSettings) -> tuple[str, torch.dtype]:
    """The kind of device and the type to compute in. Ask where the job runs: a login node has no GPU."""
    kind: str = settings.accelerator
    if kind in ("auto", "gpu"):
        has_cuda = torch.cuda.is_available() or kind == "gpu"
        kind = "mps" if torch.backends.mps.is_available() else "cuda" if has_cuda else "cpu"
    if kind != "cpu" and settings.devices > (found := torch.get_device_module(kind).device_count()):
        raise InputError(f"trainer.devices={settings.devices}, but this machine has {found} {kind} devices.")
    if settings.sync_batch_norm and kind != "cuda":
        raise InputError("trainer.sync_batch_norm needs CUDA GPUs.")
    if settings.num_nodes > 1 and not is_launched():
        raise InputError("trainer.num_nodes above 1 needs the run to be started by torchrun on each node.")
    dtype = compute_dtype(settings.precision, torch.device(kind))
    # On a CPU, Lightning trains in bf16 when asked for fp16, and scoring must agree.
    return kind, torch.bfloat16 if (kind, dtype) == ("cpu", torch.float16) else dtype


def join(settings: TrainerSettings) -> Rank:
    """Meet the run's other processes before Lightning would, so that they also share the earlier work."""
    kind, dtype = hardware_of(settings)
    if (started := int(os.environ["WORLD_SIZE"]) if is_launched() else 1) != settings.processes:
        raise InputError(
            f"torchrun started {started} processes; set trainer.devices and trainer.num_nodes to match."
        )
    index = int(os.environ["LOCAL_RANK"]) if started > 1 else 0
    device = torch.device("cpu" if kind == "cpu" else f"{kind}:{index}")
    if started == 1:
        return Rank(device, dtype)
    if kind == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group(
            "nccl" if kind == "cuda" and distributed.is_nccl_available() else "gloo"
        )
    return Rank(device, dtype, distributed.get_rank(), started)
