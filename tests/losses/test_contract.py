"""What holds for every loss config, and for losses from elsewhere."""

import inspect
import math

import pytest
import torch
import yaml
from hydra.utils import get_class
from pytorch_metric_learning import losses as peer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from metriclab import losses, mining
from metriclab.errors import InputError
from metriclab.mining import Batch
from tests.mining import reference
from tests.mining.reference import build, layouts, read_config, sample

CONFIGS = {name: read_config("loss", name) for name in reference.config_names("loss")}
MINERS = {name: build(read_config("miner", name)) for name in reference.config_names("miner")}
every_loss = pytest.mark.parametrize("name", CONFIGS)


def miners_for(loss):
    return MINERS if loss.takes_miner else {"none": None}


@every_loss
def test_every_loss_config_passes_the_public_check(name):
    config = CONFIGS[name]
    loss = losses.as_loss(build(config))
    for _ in layouts() if loss.takes_miner else range(1):
        losses.check_loss(loss)
    if "terms" not in config:
        assert config["default_miner"] in miners_for(loss)
    for corner in reference.search_corners(config):
        assert losses.as_loss(build(corner))(torch.randn(8, 8), torch.arange(8) % 2).isfinite()


@pytest.mark.parametrize(
    "path",
    sorted(p for group in ("loss", "miner") for p in (reference.CONFIGS / group).glob("*.yaml")),
    ids=lambda p: p.stem,
)
def test_python_has_the_defaults_of_the_config(path):
    config = yaml.safe_load(path.read_text(encoding="utf-8")) or {}
    if "_target_" in config and "defaults" not in config:
        for name, parameter in inspect.signature(get_class(config["_target_"])).parameters.items():
            if parameter.default is not parameter.empty and "${" not in str(config[name]):
                assert parameter.default == (
                    tuple(value) if isinstance(value := config[name], list) else value
                ), name


@every_loss
def test_a_step_never_reads_a_value_back(name):
    """Meta tensors have no values, so anything that would make the host wait for a GPU raises."""
    loss, memory = build(CONFIGS[name]).to("meta"), mining.CrossBatchMemory(80, 8).to("meta")
    for miner in miners_for(loss).values():
        embeddings, labels = (
            torch.empty(48, 8, device="meta", requires_grad=True),
            torch.arange(48, device="meta"),
        )
        loss.score(memory(embeddings, labels, labels), miner).total.backward()
        assert embeddings.grad.shape == (48, 8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_loss
def test_gpu_under_autocast_agrees_with_the_cpu(name):
    def step(device, miner):
        loss, memory = build(CONFIGS[name]).to(device), mining.CrossBatchMemory(100, 8).to(device)
        # float64 keeps rounding from moving a triplet across its margin on one device only.
        older, embeddings = torch.randn(2, 64, 8, dtype=torch.float64).to(device)
        embeddings, rows = embeddings.clone().requires_grad_(), torch.arange(64, device=device)
        memory.double()(older, rows % 5, rows + 30)
        with torch.autocast(device, torch.bfloat16):
            total = loss.score(memory(embeddings, rows % 5, rows), miner).total
            single = loss(embeddings.float(), rows % 5, miner)
        assert single.dtype == torch.float32
        assert torch.autograd.grad(single, embeddings)[0].isfinite().all()
        return total.detach().cpu(), torch.autograd.grad(total, embeddings)[0].cpu()

    for miner_name, miner in miners_for(build(CONFIGS[name])).items():
        on_gpu = step("cuda", miner)
        assert all(result.isfinite().all() for result in on_gpu)
        if miner_name not in ("random", "distance_weighted"):
            torch.testing.assert_close(on_gpu, step("cpu", miner), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [0, 0, 0, 0]])
@pytest.mark.parametrize("miner", MINERS)
@pytest.mark.parametrize(
    "loss", [losses.WeightedTripletLoss(), losses.MarginLoss(), losses.SupConLoss()], ids=str
)
def test_nothing_to_compare_gives_a_zero_that_back_propagates(loss, miner, labels):
    embeddings = sample(0, size=4)[0].requires_grad_()
    total = loss(embeddings, torch.tensor(labels), MINERS[miner])
    total.backward()
    assert total == 0
    assert not embeddings.grad.any()


@pytest.mark.parametrize("margin", [0.0, 0.5, math.pi / 2])
def test_the_arcface_target_never_rises_with_the_angle(margin):
    cosines = torch.linspace(0, math.pi, 2001, dtype=torch.float64).cos()
    assert (losses.ArcFaceLoss(2, 2, margin).with_margin(cosines).diff() < 0).all()


def test_batch_128_against_a_memory_of_16384():
    torch.manual_seed(0)
    memory, rows = mining.CrossBatchMemory(16384, 8), torch.arange(16384 + 128)
    embeddings, labels = torch.randn(len(rows), 8), rows % 1000
    for part in rows[:16384].split(128):
        memory(embeddings[part], labels[part], part)
    batch = memory(embeddings[-128:], labels[-128:], rows[-128:])
    score = losses.WeightedTripletLoss(0.2).score(batch, mining.SemiHardMiner(0.2))
    assert batch.similarity.shape == (128, 128 + 16384)
    assert score.parts["active_triplets"] > 10**6
    assert score.total == pytest.approx(0.1, abs=0.01)  # hinges spread nearly evenly over 0..0.2


def test_a_sum_weights_its_terms_and_gives_the_miner_to_those_that_take_one():
    total = build(read_config("loss", "sum", "loss@loss.terms.first=lmnn", "loss.weights.second=0.3"), 5, 4)
    (embeddings, labels), miner = sample(0), mining.HardestMiner()
    first, second = total.terms["first"](embeddings, labels, miner), total.terms["second"](embeddings, labels)
    score = total.score(Batch(embeddings, labels), miner)
    torch.testing.assert_close((score.total, score.parts["first"]), (first + 0.3 * second, first))
    assert set(score.parts) == {"first", "first/pull", "first/push", "first/active_triplets", "second"}
    assert not any(part.requires_grad for part in score.parts.values())
    assert total.proxies is total.terms["second"].weight


def test_a_sum_and_its_miner_make_one_matrix_product_each_way():
    total = losses.WeightedSum(
        {"a": losses.WeightedTripletLoss(), "b": losses.LMNNLoss(), "c": losses.SupConLoss()}
    )
    embeddings, labels = sample(0)
    with FlopCounterMode(display=False) as counter:
        total(embeddings.requires_grad_(), labels, mining.SemiHardMiner()).backward()
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 2 * (2 * 13 * 13 * 4)


@pytest.mark.parametrize(
    "loss",
    [
        losses.NormalizedSoftmaxLoss(5, 4),
        losses.WeightedSum({"only": losses.CaffeHingeLoss(5, 4)}),
        losses.as_loss(peer.CircleLoss()),
    ],
)
def test_a_miner_that_cannot_be_used_is_refused(loss):
    with pytest.raises(InputError, match="cannot use a miner"):
        loss(*sample(0), miner=mining.SemiHardMiner())


def test_a_third_party_loss_runs_in_float32_and_keeps_its_parameters():
    theirs = peer.SoftTripleLoss(5, 4)
    loss, (embeddings, labels) = losses.as_loss(theirs), sample(0)
    with torch.autocast("cpu", torch.bfloat16):
        found = loss(embeddings.bfloat16(), labels, mining.AllMiner())
    assert found.equal(theirs(embeddings.bfloat16().float(), labels))
    assert [p.dtype for p in loss.parameters()] == [torch.float32]


def test_a_third_party_loss_with_a_miner_argument_gets_the_miner():
    class Doubled(nn.Module):
        def forward(self, embeddings, labels, miner=None):
            return 2 * losses.WeightedTripletLoss()(embeddings, labels, miner)

    arguments = *sample(0), mining.HardestMiner()
    assert losses.as_loss(Doubled())(*arguments) == 2 * losses.WeightedTripletLoss()(*arguments)


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, embeddings, labels):
        return self.formula(embeddings, labels)


@pytest.mark.parametrize(
    ("formula", "complaint"),
    [
        (lambda x, y: (x[0] - x[-1]).square().sum().sqrt(), "gradient is not finite"),
        (lambda x, y: x[y > 0].mean(), "without negatives: its value is not one finite number"),
        (lambda x, y: x.detach().sum(), "does not back-propagate"),
        (lambda x, y: 2 * x.detach().sum() - x.sum(), "does not lower it"),
        (lambda x, y: x.nan_to_num().sum(), "NaN"),
        (lambda x, y: x.sum(1), "one number"),
    ],
)
def test_the_public_check_names_a_fault(formula, complaint):
    with pytest.raises(InputError, match=complaint):
        losses.check_loss(Formula(formula))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.WeightedTripletLoss(margin=-0.1), "margin"),
        (lambda: losses.ContrastiveLoss(margin=math.inf), "margin"),
        (lambda: losses.LMNNLoss(k=0), "k must"),
        (lambda: losses.LMNNLoss(mu=1.5), "mu"),
        (lambda: losses.SupConLoss(temperature=0), "temperature"),
        (lambda: losses.ArcFaceLoss(5, 4, margin=28.6), "radians"),
        (lambda: losses.NormalizedSoftmaxLoss("auto", 4), "num_classes"),
        (lambda: losses.NormalizedSoftmaxLoss(2, 4)(*sample(0)), "from 0 to 1"),
        (lambda: losses.NormalizedSoftmaxLoss(5, 3)(*sample(0)), "embedding_dim=3"),
        (lambda: losses.CaffeHingeLoss(5, 4, norm="l2"), "norm"),
        (lambda: losses.CaffeInfogainLoss(5, 4, smoothing=0.1, matrix="H.npy"), "not both"),
        (lambda: losses.WeightedSum({"first": losses.LMNNLoss()}, {"frist": 1.0}), "Did you mean 'first'"),
        (lambda: losses.WeightedSum({"first": losses.LMNNLoss()}, {"first": 0.0}), "above 0"),
        (lambda: losses.as_loss(peer.CircleLoss), "Module"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
