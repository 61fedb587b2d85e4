"""Two and three real processes on gloo, against one."""

import os
import signal

import numpy as np
import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from metriclab.errors import InputError
from metriclab.runs.folder import RunFolder
from metriclab.training.module import MetricModule
from tests.training.jobs import (
    LOOPBACK,
    STATEFUL,
    TOKENS,
    Job,
    assert_same_run,
    before,
    train,
    training_state,
)

# Adam would hide a wrong scale of the gradients, and BatchNorm sees only a rank's shard of the batch.
PLAIN = ["optimizer=sgd", "optimizer.lr=0.001", "trainer.max_steps=4", "trainer.val_every=2"]
FROZEN = ["backbone.freeze_batch_norm=true", "init_from=../start"]
METHODS = {
    "random triplets": [*FROZEN, "miner=random", "trainer.workers=2"],
    "proxies": [*FROZEN, "loss=proxy_anchor"],
    "bank and memory": [*FROZEN, *STATEFUL],
    "fresh": [*FROZEN, "miner=stochastic_class", "miner.features=fresh", "loss=normalized_softmax"],
    "chunks, a frozen epoch": [
        *(*FROZEN, "chunk_size=3", "callbacks=freeze_backbone", "sampler=shuffled"),
        "+trainer.limit_train_batches=2",
    ],
    "five images to score": ["data=vectors", "data.root=../vectors.npz", "head.dim=8"],
}


def as_ranks(count, folder, function):
    """Run `function` in processes as torchrun would start them, each in a folder of its own."""
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(count)}
    jobs = []
    try:
        for rank in map(str, range(count)):
            (folder / rank).mkdir()
            own = {"RANK": rank, "LOCAL_RANK": rank}
            jobs.append(
                Job(folder / f"{rank}.log").fork(within, folder / rank, function, environment=shared | own)
            )
        assert [job.wait() for job in jobs] == [0] * count, [job.output for job in jobs]
    finally:
        for job in jobs:
            job.end()
    return jobs


def within(folder, function):
    os.chdir(folder)
    function()


def train_each_method():
    devices, steps = int(os.environ["WORLD_SIZE"]), {}

    def record(module, optimizer):
        gradients = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
        steps[method][-1] |= {"gradients": gradients, "embeddings": module.last_batch.embeddings.detach()}
        steps[method][-1]["rows"] = module.last_batch.rows

    before(
        MetricModule,
        "training_step",
        lambda *_: steps[method].append({}),
    )
    before(MetricModule, "on_before_optimizer_step", record)
    for method, overrides in METHODS.items():
        steps[method] = []
        train(method, *PLAIN, *overrides, f"trainer.devices={devices}")
    torch.save(steps, f"../steps{os.environ['RANK']}.pt")


@pytest.fixture(scope="module")
def one_and_two(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("ranks") for _ in range(2)]
    # An untrained network's embeddings lie so close together that rounding alone would reorder them.
    start = train(tmp_path_factory.mktemp("start"), "trainer.max_steps=40", "data.val_fraction=0")
    labels = [*np.arange(40) // 4, 10, 10, 10, 11, 11, 12, 12, 12, 13, 13]
    vectors = np.random.default_rng(0).normal(size=(50, 12))
    splits = np.repeat(["train", "val", "test"], [40, 5, 5])
    for count, folder in enumerate(folders, 1):
        (folder / "start").symlink_to(start.path)
        np.savez(folder / "vectors.npz", embeddings=vectors, labels=labels, splits=splits)
        as_ranks(count, folder, train_each_method)
    return folders


@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_have_the_batches_and_gradients_of_one(one_and_two, method):
    one, two = one_and_two
    alone = torch.load(one / "steps0.pt")[method]
    first, second = (torch.load(two / f"steps{rank}.pt")[method] for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(alone) == len(first) == 4
    for ours, theirs in zip(alone, first, strict=True):
        assert torch.equal(ours["rows"], theirs["rows"])
        torch.testing.assert_close(ours["embeddings"], theirs["embeddings"], rtol=0, atol=1e-5)
        assert ours["gradients"].keys() == theirs["gradients"].keys()
        whole = torch.nn.utils.get_total_norm(ours["gradients"].values())
        for name, gradient in ours["gradients"].items():
            error = (gradient - theirs["gradients"][name]).norm()
            assert error < 1e-5 * whole and error < 1e-3 * gradient.norm(), name
    trained = {name.partition(".")[0] for name in alone[0]["gradients"]}
    assert ("loss" in trained) == (method in ("proxies", "bank and memory", "fresh"))


@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_have_the_weights_and_scores_of_one(one_and_two, method):
    one, two = (RunFolder(folder / "0" / method) for folder in one_and_two)
    states = [training_state(run.path) for run in (one, two)]
    for part in ("state_dict", "batches", "curves"):
        torch.testing.assert_close(states[0][part], states[1][part], rtol=1e-5, atol=1e-5)
    for part in ("step", "val", "test", "baseline"):
        assert one.metrics()[part] == pytest.approx(two.metrics()[part], abs=1e-5)
    ours, theirs = (np.load(run.embeddings_file("test"))["embeddings"] for run in (one, two))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert len(theirs) == two.metrics()["test"]["queries"] == (5 if method.startswith("five") else 30)


def train_on_tokens():
    os.environ["METRICLAB_CACHE"] = "cache"  # as on machines that share no disk
    for run in ("cold", "warm"):
        train(run, *PLAIN, *TOKENS, "trainer.devices=2")


def test_two_ranks_train_on_tokens_as_one_does(tmp_path):
    as_ranks(2, tmp_path, train_on_tokens)
    alone = train(tmp_path / "alone", *PLAIN, *TOKENS).curves()[-1]["train/loss"]
    for run in ("cold", "warm"):
        assert RunFolder(tmp_path / "0" / run).curves()[-1]["train/loss"] == pytest.approx(alone, rel=1e-2)
    assert len(list(tmp_path.glob("*/cache/tokens/*/*"))) == 3  # by the first rank, once for each part


def test_only_the_first_rank_writes_and_prints(one_and_two):
    two = one_and_two[1]
    assert not list((two / "1").iterdir())
    assert "on 2 × cpu" in (two / "0.log").read_text()
    assert [line for line in (two / "1.log").read_text().splitlines() if not line.startswith("[Gloo]")] == []


def gradients_of_one_step():
    def record(module, optimizer):
        torch.save([p.grad for p in module.parameters() if p.grad is not None], "gradients.pt")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricModule, "on_before_optimizer_step", record)
        one_step = ["backbone.frozen=true", "loss=proxy_anchor", "trainer.max_steps=1", "batch_size=18"]
        train("step", *one_step, f"trainer.devices={os.environ.get('WORLD_SIZE', 1)}")


def stop_and_go_on():
    gradients_of_one_step()
    overrides = [*STATEFUL, "batch_size=18", "trainer.devices=3"]
    train("whole", *overrides)

    def stop(module, *_):
        if module.global_step == 4 and module.global_rank == 2:
            signal.raise_signal(signal.SIGTERM)

    before(MetricModule, "training_step", stop)
    with pytest.raises(SystemExit, match="143"):
        train("stopped", *overrides)
    train("stopped", *overrides)
    with pytest.raises(InputError, match="nodes differ in their settings"):
        train("mixed", *overrides, f"seed={os.environ['RANK']}")


def test_a_signal_to_one_rank_stops_all_and_they_resume_bit_for_bit(tmp_path, monkeypatch):
    first, *_ = as_ranks(3, tmp_path, stop_and_go_on)
    assert "Resuming after step 5." in first.output
    assert_same_run(tmp_path / "0/whole", tmp_path / "0/stopped")
    monkeypatch.chdir(tmp_path)
    gradients_of_one_step()
    for alone, shared in zip(torch.load("gradients.pt"), torch.load("0/gradients.pt"), strict=True):
        assert (alone - shared).norm() < 1e-4 * alone.norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_nodes": 2}, "torchrun"),
        ({"devices": 0}, "trainer.devices must be 1 or more"),
        ({"sync_batch_norm": True, "accelerator": "cpu"}, "needs CUDA"),
        ({"devices": 1000, "accelerator": "cuda"}, "this machine has"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "batch_size=2000", *(f"trainer.{name}={value}" for name, value in settings.items()))
