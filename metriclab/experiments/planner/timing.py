"""Times each kind of an experiment's work on this machine, on a few rows. That spoils its model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from metriclab.allocator import memory_reused
from metriclab.data.samples import balanced_subset, factorize
from metriclab.experiments.experiment import Experiment
from metriclab.experiments.planner.clock import timed
from metriclab.experiments.planner.costs import Costs
from metriclab.mining import Batch
from metriclab.models.batches import Images, Inputs, Tokens, Vectors, batch_size_for, embed
from metriclab.models.embedder import Embedder, FrozenBlocks
from metriclab.training.distributed import Rank

_LIGHTNING = 1e-3  # seconds that the Trainer and its callbacks add to a step
_EXPORT = 5.0  # seconds to export a network of the user's own, which is done before training and after


def measure(experiment: Experiment, rank: Rank, seconds: float, build_seconds: float) -> Costs:
    """The costs for a run on all ranks. Timing takes about `seconds`, or a few passes if that is longer."""
    model, loss, miner = experiment.model.to(rank.device), experiment.loss.to(rank.device), experiment.miner
    resolved, data = experiment.resolved, experiment.data
    fixed: nn.Module | None = model.encoder if resolved.cache_features else None
    if resolved.cache_tokens and model.encoder:
        fixed = FrozenBlocks(model.encoder)
    network = Embedder(None, model.head) if resolved.cache_features else model
    labels = factorize(data.parts["train"].labels)[1]
    rows = balanced_subset(labels, 256 if rank.device.type != "cpu" else 16 if seconds < 2 else 48)
    samples, few = data.parts["train"].take(rows), np.arange(len(rows))

    def passes(size: int | None) -> tuple[Inputs, float, float]:
        spec = getattr(model.encoder, "spec", None)
        inputs, caching = data.inputs(samples, spec and spec.preprocessing.at(size)), 0.0

        def through(part: nn.Module) -> torch.Tensor:
            return embed(part, inputs, few, rank.device, rank.dtype).cpu()

        if fixed is not None:
            outputs, caching = _usual(lambda: through(fixed), seconds / 8)
            inputs = Tokens(outputs.numpy()) if resolved.cache_tokens else Vectors(outputs)
        return inputs, caching / len(few), _usual(lambda: through(network), seconds / 8)[1] / len(few)

    inputs, cache_train, embed_train = trained_on = passes(experiment.train_size)
    _, cache_held_out, embed_held_out = passes(None) if experiment.train_size else trained_on
    settings = experiment.settings
    if isinstance(inputs, Images):
        inputs = replace(inputs, augmentation=settings.data.augmentation, transform=settings.data.transform)
    whole, chunk = settings.run.batch_size // rank.count, settings.run.chunk_size
    batch = np.arange(min(whole, chunk or whole, 4 * batch_size_for(inputs, rank.device))) % len(few)
    targets, ids = (torch.from_numpy(each[batch]).to(rank.device) for each in (labels[rows], rows))

    def step() -> float:
        with torch.autocast(rank.device.type, rank.dtype, enabled=rank.dtype != torch.float32):
            embeddings = network(loaded.to(rank.device))
            value = loss.score(Batch(embeddings, targets, rows=ids), miner).total
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    each = 1e-3
    if resolved.max_steps:
        optimizer = torch.optim.AdamW([*network.train().parameters(), *loss.parameters()], 0.0, fused=True)
        loaded, loading = _usual(lambda: inputs.load(batch, [[row] for row in batch.tolist()]), 0)
        with memory_reused():
            each = _usual(step, seconds / 2, least=4)[1]
        each = max(each, loading / resolved.workers) if resolved.workers else each + loading
        each *= whole / len(batch) * settings.trainer.accumulate_grad_batches * (1.3 if chunk else 1)
    shared = (cost / rank.count for cost in (cache_train, cache_held_out, embed_train, embed_held_out))
    storing = build_seconds + _EXPORT * (not experiment.is_built_in)
    return Costs(*shared, each + _LIGHTNING, storing)  # type: ignore[call-arg]


def _usual(work: Callable[[], object], seconds: float, least: int = 2) -> tuple:
    """What `work` returns, and its usual time. The first calls are slow, so that is the lower third's."""
    times: list[float] = []
    while len(times) < least or (sum(times) < seconds and len(times) < 50):
        result, taken = timed(work)
        times.append(taken)
    return result, sorted(times)[(len(times) - 2) // 3]
