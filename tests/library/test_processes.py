"""Two real processes with Lightning's default settings equal one. All the cases share one launch."""

import os
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_metric_learning.losses import CircleLoss
from torch import nn
from torch.utils.data import DataLoader, Subset

from metriclab import MetricModule
from metriclab.errors import InputError
from metriclab.mining import HardMiner, RandomMiner
from metriclab.samplers import StochasticClassSampler
from tests.library.parts import Jittered, Record, data_of, fitted, module_of, points, trainer_of
from tests.training.jobs import LOOPBACK, Job

SGD = partial(torch.optim.SGD, lr=0.05)
FIVE = Subset(points(seed=1), [0, 1, 8, 9, 10])


class Spare(nn.Identity):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)


class TwoViews(MetricModule):
    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        return self.metric_loss(self(torch.cat([inputs, inputs + 0.1])), labels.repeat(2))


def train(devices, *middle, data=None, trainer=None, **options):
    module = module_of(*middle, optimizer=SGD, **options)
    data = data_of(train=Jittered(points()), val=FIVE, **data or {})
    fitted(module, data, record := Record(), devices=devices, **trainer or {})
    rows = [rows.sort().values for rows in record.rows]
    return {"weights": module.state_dict(), "rows": rows, "scores": module.scores}


def chunks_with_a_search(devices):
    torch.manual_seed(0)
    strategy = "ddp_find_unused_parameters_true" if devices > 1 else "auto"
    return train(devices, Spare(), chunk_size=3, trainer={"strategy": strategy})


def loaders_alone(devices):
    module, data = module_of(optimizer=SGD), data_of()
    trainer_of(devices=devices).fit(module, data.train_dataloader(), DataLoader(FIVE, 2))
    return {"weights": module.state_dict(), "scores": module.scores}


def resumed(devices):
    """The checkpoint is that of one process, or of two."""
    options = {"data": {"sampler": StochasticClassSampler}, "memory": 24}
    saved = ModelCheckpoint(f"saved{devices}", "middle", every_n_train_steps=5)
    module, data = module_of(optimizer=SGD, memory=24), data_of(train=Jittered(points()), **options["data"])
    fitted(module, data, saved, devices=devices)
    return train(devices, trainer={"ckpt_path": f"saved{devices}/middle.ckpt"}, **options)


def held_out(devices):
    module, trainer = module_of(), trainer_of(devices=devices)
    with pytest.raises(InputError):  # a padded repeat would be its own match
        trainer.test(module, data_of(test=Subset(FIVE, [0])))
    chosen = DataLoader(points(), 2, sampler=[0, 1, 8, 9, 10])
    sources = data_of(test=FIVE), DataLoader(FIVE, 2), DataLoader(FIVE, 2, shuffle=True), chosen
    return [trainer_of(devices=devices).test(module, source) for source in sources], module.scores["queries"]


CASES = {
    "global mining": partial(train, miner=HardMiner(), loss="WeightedTripletLoss"),
    "random mining": partial(train, miner=RandomMiner(), loss="WeightedTripletLoss"),
    "proxies": partial(train, loss="ProxyAnchorLoss", loss_lr=0.01),
    "their loss": lambda devices: train(devices, loss=CircleLoss(gamma=4)),
    "unused weights": lambda devices: torch.manual_seed(0) and train(devices, Spare()),
    "class-based mining": partial(train, data={"sampler": partial(StochasticClassSampler, refresh_every=2)}),
    "memory": partial(train, memory=24, data={"num_workers": 1}),
    "chunks": partial(train, chunk_size=3, trainer={"accumulate_grad_batches": 2}),
    "chunks with proxies": partial(train, chunk_size=3, loss="ProxyAnchorLoss", loss_lr=0.01),
    "chunks and unused weights": lambda devices: (
        torch.manual_seed(0) and train(devices, Spare(), chunk_size=3)
    ),
    "chunks and a search for unused weights": chunks_with_a_search,
    "two views": partial(train, kind=TwoViews),
    "loaders alone": loaders_alone,
    "resumed": resumed,
    "held out": held_out,
}


def run_cases(folder, rank):
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.save({name: case(2) for name, case in CASES.items()}, f"{rank}.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), **LOOPBACK}
    jobs = [
        Job(folder / f"{rank}.log").fork(
            run_cases, folder, rank, environment=meeting | {"LOCAL_RANK": str(rank)}
        )
        for rank in range(2)
    ]
    try:
        assert [job.wait() for job in jobs] == [0, 0], [job.output[-3000:] for job in jobs]
    finally:
        for job in jobs:
            job.end()
    return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_processes_equal_one(results, name):
    first, second = (result[name] for result in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, CASES[name](1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["chunks", "chunks with proxies"])
def test_chunks_on_two_processes_equal_the_whole_batch_on_one(results, name):
    torch.testing.assert_close(results[0][name], CASES[name](1, chunk_size=None), rtol=0, atol=1e-5)
