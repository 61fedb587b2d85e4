"""The Lightning module: embed, mine, loss."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from metriclab.losses import Loss, Score
from metriclab.mining import Batch, CrossBatchMemory, Miner
from metriclab.models.embedder import Embedder
from metriclab.models.shortcuts import shortcuts_for
from metriclab.training.loader import Loaded, Sampler
from metriclab.training.optimizers import AdamW
from metriclab.training.ranks import Rank


@dataclass(frozen=True)
class Method:
    """How batches are chosen and scored."""

    sampler: Sampler
    loss: Loss
    miner: Miner | None = None
    memory: CrossBatchMemory | None = None


class MetricModule(LightningModule):
    def __init__(
        self,
        network: Embedder,
        method: Method,
        labels: Tensor,
        optimizer: AdamW,
        max_steps: int,
        seed: int,
        rank: Rank,
    ) -> None:
        super().__init__()
        self.network, self.loss, self.memory = network, method.loss, method.memory
        self.miner, self.sampler, self.labels = method.miner, method.sampler, labels
        self.rates, self.max_steps, self.seed, self.rank = optimizer, max_steps, seed, rank
        self.step = 0  # steps done, over all restarts
        self.last: tuple[Batch, Score]
        self.shortcuts: AbstractContextManager
        self.to(rank.device)

    def training_step(self, loaded: Loaded) -> Tensor:
        self._seed(self.rank.index + 1)  # dropout differs by rank
        with self.shortcuts:
            embeddings = self.rank.gather(self.network(loaded.inputs[0]))
        self.sampler.observe(loaded.rows[0], embeddings)

        self._seed(0)  # every rank mines the same triplets
        rows = torch.from_numpy(loaded.rows[0])
        labels, rows = torch.stack([self.labels[rows], rows]).to(self.device, non_blocking=True)
        batch = Batch(embeddings, labels) if self.memory is None else self.memory(embeddings, labels, rows)
        score = self.loss.score(batch, self.miner)
        self.last = batch, score
        return score.total

    def on_train_batch_start(self, loaded: Loaded, batch_idx: int) -> None:
        if batch_idx == 0:
            example, count = loaded.inputs[0][:1], len(loaded.inputs[0])
            self.shortcuts = shortcuts_for(self.network, example, count, self.rank.dtype)
        for rows, inputs in zip(loaded.rows[1:], loaded.inputs[1:], strict=True):
            with self.shortcuts:
                self.sampler.observe(rows, self.rank.infer(self.network, inputs))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * self.rates.share_of_peak(self.step, self.max_steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.rates.create(self.network, self.network.head, self.loss)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # the stream has moved the inputs, and the rows are wanted on the host

    def _seed(self, stream: int) -> None:
        """Make what is drawn next a function of the seed and the step, so no generator need be saved."""
        seed = int(np.random.SeedSequence([self.seed, self.step, stream, 2]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


def weights_of(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in network.state_dict().items()}
