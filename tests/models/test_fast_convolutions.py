"""The quick embedding loop gives what a plain forward pass gives, and leaves everything as it was."""

import threading
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from metriclab.data.transforms import Preprocessing
from metriclab.models import batches, winograd
from metriclab.models.backbone import Backbone
from metriclab.models.fast_convolutions import FastConvolutions


def with_statistics(network):
    """New BatchNorms do nothing, and would hide a wrong fold."""
    torch.manual_seed(0)
    for part in network.modules():
        if isinstance(part, nn.BatchNorm2d) and part.track_running_stats:
            part.running_mean.normal_(0, 0.2)
            part.running_var.uniform_(0.5, 2)
            if part.affine:
                nn.init.uniform_(part.weight, 0.5, 1.5)
                nn.init.normal_(part.bias, 0, 0.2)
    return network.eval()


@torch.no_grad()
def check_same(network, images):
    expected, fast = network(images), FastConvolutions(network, images[:1])
    with fast:
        found = network(images)
    assert (found - expected).norm() < 2e-5 * expected.norm()
    return fast


@pytest.mark.parametrize("tile", [3, 4])
@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (7, 7), (12, 12), (13, 5)])
def test_winograd_equals_the_direct_convolution(tile, shape):
    torch.manual_seed(0)
    images, filters, bias = torch.randn(3, 11, *shape), torch.randn(21, 11, 3, 3), torch.randn(21)
    found = winograd.convolve(images, tile, winograd.transform(filters, tile), bias)
    torch.testing.assert_close(found, torch.conv2d(images, filters, bias, padding=1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "test_nfnet", "test_byobnet"])
def test_real_networks_give_the_same(name):
    network = with_statistics(timm.create_model(name, num_classes=0))
    fast = check_same(network, torch.rand(3, 3, 48, 48))
    if name == "resnet10t":
        assert len(fast._folded) == sum(isinstance(part, nn.BatchNorm2d) for part in network.modules())
        assert any(plan.tile for plan in fast._plans.values())


@pytest.mark.parametrize("tile", [3, 4])
@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (8, 8), (13, 5)])
def test_winograd_has_the_direct_convolutions_gradients(tile, shape, monkeypatch):
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", 4)
    torch.manual_seed(0)
    given = [torch.randn(size, requires_grad=True) for size in ((5, 11, *shape), (21, 11, 3, 3), 21)]
    weights = torch.randn(5, 21, *shape)
    found = torch.autograd.grad(winograd.Convolution.apply(*given, tile).mul_(2), given, weights)
    expected = torch.autograd.grad(2 * torch.conv2d(*given, padding=1), given, weights)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_tiles_are_the_same_on_any_number_of_threads():
    torch.manual_seed(0)
    images, filters = torch.randn(5, 11, 13, 5), winograd.transform(torch.randn(21, 11, 3, 3), 4)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(winograd.convolve(images, 4, filters, None))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("frozen", [True, False])
def test_training_gives_the_same_as_the_weights_change(frozen):
    torch.manual_seed(0)
    backbone = Backbone("timm", "resnet10t", pretrained=False, freeze_batch_norm=frozen)
    backbone.freeze(plain := backbone.encoder("native", 64, "squash"), None, 0, frozen)
    plain = with_statistics(plain).train()
    norms = [part for part in plain.modules() if isinstance(part, nn.BatchNorm2d)]
    quick, images = deepcopy(plain), torch.rand(4, 3, 64, 64)
    fast = FastConvolutions(quick, images[:1], training=True)
    assert len(fast._folded) == len(norms) * frozen
    for network, context in (plain, nullcontext()), (quick, fast):
        optimizer = torch.optim.SGD(network.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            with context:
                features = network(images)
            features.square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(quick.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)
    for found, expected in zip(quick.parameters(), plain.parameters(), strict=True):
        if expected.requires_grad:  # a ReLU within rounding of 0 may fall either way
            assert (found.grad - expected.grad).norm() < 0.01 * expected.grad.norm()


@pytest.mark.parametrize("blocks", [None, 1])
@pytest.mark.parametrize("name", ["resnet10t", "resnetv2_18", "test_vit"])
def test_an_encoder_trains_the_same_layers_in_the_same_modes(name, blocks, monkeypatch):
    def step(least_pixels):
        for limit in ("_TRAINING_PIXELS", "_INFERENCE_PIXELS"):
            monkeypatch.setattr(f"metriclab.models.fast_convolutions.{limit}", least_pixels)
        torch.manual_seed(0)
        backbone = Backbone("timm", name, pretrained=False)
        backbone.freeze(encoder := backbone.encoder("native", 64, "squash"), blocks, 0, True)
        with_statistics(encoder).train()(torch.rand(4, 3, 64, 64)).pow(3).mean().backward()
        gradients = {
            name: weight.grad for name, weight in encoder.named_parameters() if weight.grad is not None
        }
        return gradients, [part.training for part in encoder.modules()], dict(encoder.named_buffers())

    (gradients, modes, buffers), expected = step(0), step(np.inf)
    assert gradients.keys() == expected[0].keys() and modes == expected[1]
    torch.testing.assert_close(buffers, expected[2], atol=0, rtol=0)
    for key, gradient in expected[0].items():
        assert (gradients[key] - gradient).norm() <= 0.01 * gradient.norm()


class Wired(nn.Module):
    def __init__(self, wiring, **norm):
        super().__init__()
        self.wiring, self.norm = wiring, nn.BatchNorm2d(32, **norm)
        self.a, self.b = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, images):
        return self.wiring(self, images)


@pytest.mark.parametrize(
    ("wiring", "norm", "folds"),
    [
        (lambda net, x: net.norm(net.a(x)), {}, 1),
        (lambda net, x: net.norm(net.a(x)), {"affine": False}, 1),
        (lambda net, x: net.norm(net.a(x)), {"track_running_stats": False}, 0),
        (lambda net, x: net.norm(y := net.a(x)) + y, {}, 0),
        (lambda net, x: torch.cat([y := net.a(x), net.norm(y)]), {}, 0),
        (lambda net, x: net.norm(net.a(x).relu_()), {}, 0),
        (lambda net, x: net.norm(net.a(x)) + net.norm(net.b(x)), {}, 0),
        (lambda net, x: net.a(net.norm(net.a(x))), {}, 0),
    ],
)
def test_a_batch_norm_is_folded_only_where_that_changes_nothing(wiring, norm, folds):
    fast = check_same(with_statistics(Wired(wiring, **norm)), torch.rand(2, 32, 8, 8))
    assert len(fast._folded) == folds


class Small(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(3, 32, 3, 2), nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Dropout()
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images):
        return super().forward(images / 255)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("metriclab.models.fast_convolutions._INFERENCE_PIXELS", 0)
    monkeypatch.setattr(batches, "_BATCH_PIXELS", 3 * 17**2)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def noise(row):
    return Image.fromarray(np.random.default_rng(row).integers(256, size=(17, 17, 3), dtype=np.uint8))


def test_a_network_in_training_is_left_as_it_was(two_threads):
    network, images = with_statistics(Small()).train(), batches.Images(noise, Preprocessing(17))
    rows, reports = np.random.default_rng(0).permutation(31), []
    weights = {name: value.clone() for name, value in network.state_dict().items()}
    random = torch.get_rng_state()
    found = batches.embed(network, images, rows, torch.device("cpu"), progress=lambda *n: reports.append(n))

    assert network.training and not found.requires_grad and reports[-1] == (31, 31)
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)
    torch.testing.assert_close(found, batches.infer(network, images.load(rows), torch.float32))
    assert torch.equal(found, batches.embed(network, images, rows, torch.device("cpu")))

    nn.init.normal_(network[1].weight, 0, 0.05)  # a training step later, nothing is stale
    found = batches.embed(network, images, rows, torch.device("cpu"))
    torch.testing.assert_close(found, batches.infer(network, images.load(rows), torch.float32))


def test_a_failure_restores_the_mode_and_the_threads(two_threads):
    network, images = Small(), batches.Images(lambda row: noise(row if row < 20 else -1), Preprocessing(17))
    with pytest.raises(ValueError, match="negative"):
        batches.embed(network, images, np.arange(40), torch.device("cpu"))
    counts = [torch.get_num_threads()]
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert network.training and counts == [2, 2]
