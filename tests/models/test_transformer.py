import pytest
import timm
import torch
import torchvision

from metriclab.errors import InputError
from metriclab.models import transformer
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import FrozenBlocks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def vit(**options):
    body = timm.create_model("test_vit", num_classes=0, img_size=48, depth=2, **options).double()
    for parameter in body.parameters():  # as made, biases are zero and attention is nearly even
        torch.nn.init.normal_(parameter, std=0.3)
    return body


def encoder(name="test_vit", **settings):
    backbone = Backbone("timm", name, pretrained=False)
    network = backbone.encoder("native", 64, "squash")
    backbone.freeze(network, settings.get("train_blocks"), settings.get("drop_tokens", 0), False)
    return network


@pytest.mark.parametrize("first_late", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"qkv_bias": False, "init_values": None},
        {"reg_tokens": 2, "no_embed_class": True},
        {"pre_norm": True, "fc_norm": True},
        {"global_pool": "avg"},
        {"global_pool": "map", "class_token": False},
    ],
)
def test_early_and_late_blocks_give_timms_own_values_and_gradients(options, first_late):
    body, images = vit(**options), torch.randn(3, 3, 48, 48).double()
    assert transformer.is_plain(body)
    tokens, weights = transformer.early_blocks(body, images, first_late), list(body.parameters())
    found, expected = transformer.late_blocks(body, tokens, first_late, False, 0), body(images)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), weights) for x in (found, expected)))
    patches = body.forward_features(images)[:, body.num_prefix_tokens :]
    torch.testing.assert_close(transformer.late_blocks(body, tokens, first_late, True, 0), patches)


def test_other_kinds_of_attention_are_left_to_timm():
    assert not transformer.is_plain(vit(qk_norm=True))
    with pytest.raises(InputError, match=r"drop_tokens needs .* resnet10t is not one"):
        encoder("resnet10t", drop_tokens=0.5)


def test_patches_are_dropped_in_training_only_and_differ_by_image():
    network, seen = encoder(train_blocks=2, drop_tokens=0.75), []
    network.network.body.blocks[-2].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    twins = torch.rand(1, 3, 64, 64).expand(2, -1, -1, -1)
    network.eval()(twins)
    network.train()(twins)
    whole, part = seen
    assert (whole.shape[1], part.shape[1]) == (1 + 16, 1 + 4)
    kept = torch.cdist(part, whole).argmin(2)
    assert kept[:, 0].tolist() == [0, 0] and (kept.diff() > 0).all() and not torch.equal(*kept)


def test_tokens_stand_in_for_their_images_and_depend_on_no_weight_that_trains():
    network, images = encoder(train_blocks=2), torch.rand(2, 3, 64, 64)
    tokens = FrozenBlocks(network)(images)
    assert not tokens.requires_grad
    torch.testing.assert_close(network(tokens), network(images), atol=5e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2, "no_embed_class": True}])
def test_smaller_images_get_the_tokens_that_timm_gives_at_a_dynamic_size(options):
    body, dynamic = (vit(**options, dynamic_img_size=flag).float() for flag in (False, True))
    dynamic.load_state_dict(body.state_dict())
    images = torch.randn(2, 3, 32, 32)
    found = transformer.late_blocks(body, transformer.early_blocks(body, images, 1), 1, False, 0)
    torch.testing.assert_close(found, dynamic(images), atol=1e-4, rtol=0)
    assert not body.dynamic_img_size


DINOV3 = 'vit_small_patch16_dinov3 {"depth": 3, "embed_dim": 48, "init_values": 1.0}'


@pytest.mark.parametrize("size", [64, 48])
def test_dinov3_gives_its_class_token_from_images_and_from_tokens(size):
    network, images = encoder(DINOV3, train_blocks=2), torch.rand(2, 3, size, size)
    expected = network.network.body.forward_features(network.normalised(images))[:, 0]
    torch.testing.assert_close(network(images), expected)
    torch.testing.assert_close(network(FrozenBlocks(network)(images)), expected, atol=1e-2, rtol=0)


def test_dinov3s_remaining_patches_keep_their_positions():
    network, seen = encoder(DINOV3, train_blocks=2, drop_tokens=0.5), []
    block, images = network.network.body.blocks[1], torch.rand(2, 3, 64, 64)
    block.register_forward_pre_hook(lambda _, x, more: seen.append((x[0], more["rope"])), with_kwargs=True)
    network.eval()(images)
    network.train()(images)
    (whole, rope), (part, kept_rope) = seen
    torch.testing.assert_close(kept_rope[:, 0], rope[torch.cdist(part[:, 5:], whole[:, 5:]).argmin(2)])


def test_a_released_dinov3_keeps_its_average():
    network = Backbone("timm", DINOV3, pretrained=False).encoder("native", 64, "squash", revision=1)
    images = torch.rand(2, 3, 64, 64)
    tokens = network.network.body.forward_features(network.normalised(images))
    torch.testing.assert_close(network(images), tokens[:, 5:].mean(1))


@pytest.mark.parametrize(("revision", "positions"), [(1, 1 + 49), (2, 49)])
def test_torchvisions_class_token_is_no_patch(monkeypatch, revision, positions):
    small = torchvision.models.VisionTransformer(224, 32, 1, 2, 16, 16)
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: small)
    network = Backbone("torchvision", "vit_b_32", False).encoder("avg", 224, "squash", revision=revision)
    assert network.network(torch.rand(1, 3, 224, 224)).shape == (1, positions, 16)
