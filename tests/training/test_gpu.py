import gc
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import metriclab
from metriclab.errors import RunError
from metriclab.models.embedder import Encoder
from metriclab.runs.folder import RunFolder
from metriclab.runs.model import load_model
from metriclab.training.checkpoint import LastCheckpoint, load_checkpoint
from metriclab.training.gradient_cache import embed_in_chunks
from metriclab.training.module import MetricModule
from tests.training.jobs import STATEFUL, TOKENS, train, train_until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU = ["trainer.accelerator=auto", "trainer.precision=auto", "trainer.workers=2"]


def assert_finished_with_whole_curves(folder):
    assert 0 < folder.metrics()["test"]["map@r"] <= 1
    assert [row["step"] for row in folder.curves()] == list(range(13))
    assert all(math.isfinite(value) for row in folder.curves() for value in row.values())


def test_gpu_auto_precision_is_bf16_with_float32_weights(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16")
    seen, forward = set(), Encoder.forward

    def watched(self, images):
        seen.add((images.device.type, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")))
        return forward(self, images)

    monkeypatch.setattr(Encoder, "forward", watched)
    folder = train(tmp_path, *GPU, "trainer.workers=auto", "trainer.max_steps=200", "trainer.val_every=50")
    assert {dtype for device, dtype in seen if device == "cuda"} == {torch.bfloat16}
    assert {parameter.dtype for parameter in load_model(tmp_path).parameters()} == {torch.float32}
    losses = [row["train/loss"] for row in folder.curves()[1:]]
    assert sum(losses[-20:]) < sum(losses[:20])


@pytest.mark.parametrize("precision", ["auto", "16"])
def test_gpu_trains_on_thinned_tokens(tmp_path, precision):
    wide = ["backbone.name=vit_small_patch14_dinov2", "data.image_size=56", "backbone.drop_tokens=0.5"]
    assert_finished_with_whole_curves(train(tmp_path, *GPU, *TOKENS, *wide, f"trainer.precision={precision}"))


def test_gpu_fp16_resumes_with_its_loss_scale(tmp_path):
    checkpoint = RunFolder(tmp_path).checkpoint
    train_until(7, tmp_path, *GPU, "trainer.precision=16")
    state = load_checkpoint(checkpoint)
    assert state["global_step"] == 4 and state["MixedPrecision"]["scale"] > 0
    state["MixedPrecision"]["scale"] = 3.0  # a new scaler would only ever have powers of two
    torch.save(state, checkpoint)
    assert_finished_with_whole_curves(train(tmp_path, *GPU, "trainer.precision=16"))
    assert load_checkpoint(checkpoint)["MixedPrecision"]["scale"] == 3.0


@pytest.mark.parametrize("lag", [[], ["miner=stochastic_class", "miner.lag=1"]], ids=["ahead", "no lag"])
def test_gpu_workers_load_the_same_batches(tmp_path, monkeypatch, lag):
    batches, step = [], MetricModule.training_step

    def watched(self, batch, batch_idx):
        assert batch[0].is_cuda
        batches.append(batch[0].cpu())
        return step(self, batch, batch_idx)

    monkeypatch.setattr(MetricModule, "training_step", watched)
    # The miner's choice follows the model, which a GPU need not repeat exactly, so give it no say.
    same = ["miner.beta=null", "miner.alphas=[100]"] if lag else []
    for workers in (0, 3):
        train(tmp_path / str(workers), *GPU, *lag, *same, f"trainer.workers={workers}")
    assert len(batches) == 24
    assert torch.equal(torch.stack(batches[:12]), torch.stack(batches[12:]))


@pytest.mark.parametrize(
    "method",
    [
        STATEFUL,
        ["miner=stochastic_class", "miner.features=fresh", "loss=normalized_softmax"],
        ["loss=contrastive", "memory=40"],
        ["loss=proxy_anchor", "backbone.frozen=true", "trainer.workers=auto"],
    ],
    ids=["bank and memory", "fresh and proxies", "memory", "frozen"],
)
def test_gpu_methods_with_state_resume(tmp_path, method):
    train_until(7, tmp_path, *GPU, *method)
    assert_finished_with_whole_curves(train(tmp_path, *GPU, *method))


def test_gpu_run_goes_on_on_a_cpu(tmp_path):
    train_until(7, tmp_path, *GPU, *STATEFUL)
    assert_finished_with_whole_curves(train(tmp_path, *GPU, *STATEFUL, "trainer.accelerator=cpu"))


def test_gpu_sync_batch_norm_gives_a_model_that_loads(tmp_path):
    train(tmp_path, *GPU, "trainer.sync_batch_norm=true", "data.val_fraction=0")
    assert load_model(tmp_path)(torch.rand(2, 3, 16, 16)).shape == (2, 16)


def test_gpu_out_of_memory_names_the_settings_to_lower(tmp_path):
    heavy = ["backbone=resnet18", "backbone.pretrained=false", "data.image_size=224", "batch_size=96"]
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 600 * 2**20  # a step keeps about 2 GB of activations
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(RunError, match=r"Out of memory\. Lower batch_size, data\.image_size"):
            train(tmp_path, *GPU, *heavy, "trainer.precision=32")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "method",
    [[], ["miner=semi_hard", "memory=40"], ["loss=normalized_softmax"], ["trainer.precision=16"]],
    ids=["default", "memory", "proxies", "fp16"],
)
def test_gpu_steps_between_logged_ones_never_wait_for_it(tmp_path, monkeypatch, method):
    end_of_step, watched = LastCheckpoint.on_train_batch_end, []

    def watch_steps_12_to_19(self, *args):
        end_of_step(self, *args)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn" if 11 <= args[0].global_step < 19 else "default")
        watched.append(torch.cuda.get_sync_debug_mode())

    monkeypatch.setattr(LastCheckpoint, "on_train_batch_end", watch_steps_12_to_19)
    sparse = ["trainer.max_steps=20", "trainer.val_every=20", "trainer.log_every=10"]
    try:
        with warnings.catch_warnings(record=True) as caught:
            train(tmp_path, *GPU, *sparse, *method)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(watched) == 8
    waits = {f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)}
    assert not waits


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gpu_leaves_the_users_parts_on_their_device(tmp_path, device):
    class Scaled(nn.Linear):
        def forward(self, anchors, references):
            return torch.cdist(super().forward(anchors), super().forward(references))

    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).to(device)
    head, distance = nn.Linear(8, 8).to(device), Scaled(8, 8).to(device)
    for number in range(2):
        run = metriclab.train(
            backbone=backbone,
            head=head,
            distance=distance,
            overrides={"trainer.max_steps": 4, "data.classes": 30, "data.image_size": 16, "batch_size": 16},
            run_dir=tmp_path / str(number),
        )
        assert 0 < run.metrics()["test"]["map@r"] <= 1
        assert {weight.device.type for weight in nn.ModuleList([backbone, head, distance]).parameters()} == {
            device
        }


def test_gpu_holds_the_data_set(tmp_path):
    data = TensorDataset(torch.randn(400, 8, device="cuda"), torch.arange(400, device="cuda") % 40)
    run = metriclab.train(data, batch_size=16, overrides={"trainer.max_steps": 4}, run_dir=tmp_path)
    assert 0 < run.metrics()["test"]["map@r"] <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpu_gradient_caching_repeats_the_dropout(dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 4)).cuda()
    inputs, gradients = torch.randn(20, 8, device="cuda"), []
    for embed in partial(embed_in_chunks, model, size=8), lambda x: torch.cat(list(map(model, x.split(8)))):
        torch.manual_seed(0)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            value = embed(inputs).float().square().sum()
        gradients.append(
            torch.cat([each.flatten() for each in torch.autograd.grad(value, [*model.parameters()])])
        )
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()
