"""Losses, miners, the memory and gradient caching, inside a Trainer."""

from functools import partial

import pytest
import torch
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from torch import nn
from torch.utils.data import TensorDataset

from metriclab import MetricModule
from metriclab.errors import InputError
from metriclab.mining import SemiHardMiner
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import FrozenBlocks
from metriclab.samplers import StochasticClassSampler
from tests.library.parts import LOSSES, Record, assert_same, data_of, fitted, loss_named, module_of, points

SGD, QUICK = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.AdamW, lr=1e-2)
METHODS = {
    "proxies": lambda: {"loss": "ProxyAnchorLoss"},
    "their proxies": lambda: {"loss": their_losses.ArcFaceLoss(12, 8, scale=16)},
    "their pair": lambda: {"loss": their_losses.CircleLoss(), "miner": their_miners.MultiSimilarityMiner()},
    "their miner": lambda: {
        "loss": "WeightedTripletLoss",
        "miner": their_miners.TripletMarginMiner(),
        "memory": 24,
    },
    "their memory": lambda: {"loss": their_losses.CrossBatchMemory(their_losses.SupConLoss(), 8, 32)},
    "memory": lambda: {"miner": SemiHardMiner(), "memory": 32},
}


@pytest.mark.parametrize("mined", [False, True], ids=["balanced", "class-based mining"])
@pytest.mark.parametrize("method", METHODS)
def test_methods_learn(method, mined):
    torch.manual_seed(0)
    module, record = module_of(optimizer=QUICK, **METHODS[method]()), Record()
    start = {weight: weight.clone() for weight in module.parameters()}
    fitted(module, data_of(**{"sampler": StochasticClassSampler} if mined else {}), record, max_steps=42)
    assert record.scores[42] > record.scores[6] + 0.05
    assert not any(weight.equal(before) for weight, before in start.items())


def test_the_losss_weights_can_have_their_own_learning_rate():
    module = module_of(loss="ProxyAnchorLoss", optimizer=partial(torch.optim.Adam, lr=1e-4), loss_lr=0.1)
    before = [weight.clone() for weight in module.parameters()]
    after = fitted(module, max_steps=1).parameters()
    moved = [(old - new).abs().max().item() for old, new in zip(before, after, strict=True)]
    assert moved == pytest.approx([1e-4] * 4 + [0.1], rel=1e-2)
    assert_same(fitted(module_of(loss_lr=0.1)), fitted(module_of()))


def test_the_memory_holds_the_latest_rows():
    module = fitted(module_of(memory=32), None, record := Record())
    assert sorted(module.state_dict()["memory.rows"].tolist()) == sorted(torch.cat(record.rows[-2:]).tolist())


def test_a_distance_with_weights_learns():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.Parameter(torch.ones(8))

        def forward(self, anchors, references):
            return torch.cdist(anchors * self.scales, references * self.scales)

    assert (fitted(module_of(distance=Scaled(), memory=16)).distance.scales != 1).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_chunks_give_the_whole_batchs_gradient(loss):
    whole, chunked = Record(), Record()
    for record, size in (whole, None), (chunked, 5):
        fitted(module_of(loss=loss, optimizer=SGD, chunk_size=size), data_of(val=None), record, max_steps=2)
    torch.testing.assert_close(chunked.gradients, whole.gradients)


@pytest.mark.parametrize("method", METHODS)
def test_chunks_go_with_miners_memories_and_third_party_losses(method):
    def run(size):
        torch.manual_seed(0)
        module = module_of(optimizer=partial(SGD, lr=0.01), chunk_size=size, **METHODS[method]())
        return fitted(module, data_of(val=None, sampler=StochasticClassSampler), max_steps=3)

    assert_same(run(5), run(None), 1e-5)


class Uncached(MetricModule):
    def forward(self, inputs):
        return torch.cat([self.model(chunk) for chunk in inputs.split(5)])


@pytest.mark.parametrize("inputs", ["images", "cached tokens"])
def test_chunks_replay_their_dropped_tokens(inputs):
    def gradients(drop=0.5, kind=MetricModule, **options):
        torch.manual_seed(0)
        backbone = Backbone("timm", "test_vit", pretrained=False)
        backbone.freeze(encoder := backbone.encoder("native", 64, "squash"), 2, drop, False)
        images = torch.rand(16, 3, 64, 64)
        rows = images if inputs == "images" else FrozenBlocks(encoder)(images)
        data = data_of(train=TensorDataset(rows, torch.arange(16) // 4), val=None)
        module = kind(encoder.train(), loss_named("SupConLoss"), optimizer=SGD, **options)
        fitted(module, data, record := Record(), max_steps=2)
        return record.gradients

    cached = gradients(chunk_size=5)
    torch.testing.assert_close(cached, gradients(kind=Uncached))
    assert not torch.allclose(cached[0][0], gradients(drop=0, chunk_size=5)[0][0])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_chunks_replay_their_dropout(precision):
    options = {"precision": precision, "max_steps": 3, "limit_val_batches": 0}
    cached = fitted(module_of(nn.Dropout(0.5), optimizer=SGD, chunk_size=5), **options)
    assert_same(cached, fitted(module_of(nn.Dropout(0.5), optimizer=SGD, kind=Uncached), **options), 1e-6)


def test_chunks_keep_no_activations():
    kept, inputs = [], points().tensors[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape[-1:]) or t, lambda t: t):
        assert module_of(chunk_size=5)(inputs).requires_grad
    assert (32,) not in kept


def test_chunks_take_inputs_of_many_parts():
    class Parts(nn.Linear):
        def forward(self, inputs):
            assert len(inputs["name"]) == len(inputs["halves"][0])
            return super().forward(torch.cat(inputs["halves"], 1))

    def run(size):
        torch.manual_seed(0)
        rows = [({"halves": (row[:6], row[6:]), "name": "text"}, label) for row, label in points()]
        module = MetricModule(Parts(12, 8), loss_named("SupConLoss"), optimizer=SGD, chunk_size=size)
        return fitted(module, data_of(train=rows, val=rows))

    assert_same(run(5), run(None), 1e-5)


def test_chunks_take_texts_and_leave_unused_weights_and_the_generator_alone():
    class Texts(nn.Linear):
        def forward(self, texts):
            return nn.functional.dropout(
                super().forward(torch.tensor([[float(len(text))] for text in texts]))
            )

    model = Texts(1, 4)
    model.unused = nn.Parameter(torch.ones(1))
    embeddings = MetricModule(model, loss_named("SupConLoss"), chunk_size=2)(["a", "bb", "ccc"])
    torch.rand(1)
    state = torch.get_rng_state()
    embeddings.sum().backward()
    assert torch.equal(model.bias.grad, 2.0 * (embeddings != 0).sum(0))
    assert model.unused.grad is None and torch.equal(torch.get_rng_state(), state)


def test_chunks_give_inputs_their_gradient():
    model, inputs = nn.Linear(3, 2), torch.randn(5, 3, requires_grad=True)
    MetricModule(model, loss_named("SupConLoss"), chunk_size=2)(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, model.weight.sum(0).expand(5, 3))


def test_chunks_refuse_batch_statistics():
    for norm in nn.BatchNorm1d(32), nn.BatchNorm1d(32, track_running_stats=False).eval():
        with pytest.raises(InputError, match="BatchNorm that learns"):
            fitted(module_of(norm, chunk_size=4))
    frozen = [module_of(nn.BatchNorm1d(32).eval(), optimizer=SGD, chunk_size=size) for size in (4, None)]
    assert_same(*map(fitted, frozen), 1e-5)


def test_a_run_with_chunks_refuses_batch_statistics_before_it_starts(train, few_glyphs, tmp_path):
    with pytest.raises(InputError, match=r"backbone\.freeze_batch_norm=true"):
        train(*few_glyphs, "chunk_size=4")
    assert not list(tmp_path.iterdir())


def test_chunks_large_enough_for_the_quick_convolutions_give_the_same_gradient():
    def gradients(size):
        torch.manual_seed(0)
        backbone = Backbone("timm", "resnet10t", pretrained=False)
        backbone.freeze(encoder := backbone.encoder("native", 96, "squash"), None, 0, True)
        images, labels = torch.rand(40, 3, 96, 96), torch.arange(40) // 4
        module = MetricModule(encoder.train(), loss_named("SupConLoss"), chunk_size=size)
        module.loss(module(images * labels.view(-1, 1, 1, 1)), labels).backward()
        return torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.requires_grad])

    whole = gradients(None)
    assert (gradients(32) - whole).norm() < 1e-3 * whole.norm()
