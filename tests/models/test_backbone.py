import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from metriclab.errors import InputError
from metriclab.models.backbone import Backbone
from metriclab.models.embedder import Embedder, Head
from metriclab.runs.model import load_model, save_model


def encoder(library="timm", name="resnet10t", pooling="native", size=64, **settings):
    backbone = Backbone(library, name, **{"pretrained": False} | settings)
    network = backbone.encoder(pooling, size, "crop")
    batch_norm = settings.get("freeze_batch_norm", not backbone.from_scratch)
    backbone.freeze(network, settings.get("train_blocks"), settings.get("drop_tokens", 0), batch_norm)
    return network


def trainable(network):
    return {
        name.removeprefix("network.body.")
        for name, value in network.named_parameters()
        if value.requires_grad
    }


@pytest.mark.parametrize(
    ("library", "name", "size", "own_width", "local_width"),
    [
        ("timm", "mobilenetv3_small_100", 64, 1024, 576),
        ("timm", "test_vit", 64, 64, 64),
        ("timm", "test_mambaout", 64, 256, 64),  # channels last
        ("torchvision", "resnet18", 32, 512, 512),
        ("torchvision", "mobilenet_v3_small", 64, 1024, 576),
        ("torchvision", "squeezenet1_1", 64, 512, 512),
    ],
)
def test_any_network_gives_features_and_can_be_stored(library, name, size, own_width, local_width, tmp_path):
    assert encoder(library, name, "max", size).width == local_width
    model = Embedder(encoder(library, name, "native", size), Head(own_width, 8)).eval()
    save_model(model, tmp_path)
    images = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    torch.testing.assert_close(load_model(tmp_path)(images / 255), model(images))


def test_preprocessing_travels_with_the_weights():
    imagenet, inception = encoder(name="resnet18.tv_in1k").spec, encoder(name="test_vit").spec
    assert (imagenet.mean, imagenet.preprocessing.crop_fraction) == ((0.485, 0.456, 0.406), 0.875)
    assert (imagenet.preprocessing.interpolation, inception.preprocessing.interpolation) == (
        "bilinear",
        "bicubic",
    )
    assert inception.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("file", ["weights.pth", "weights.safetensors"])
def test_a_local_file_gives_its_models_features(library, file, tmp_path):
    source = torchvision.models.resnet18().eval()
    (save_file if "safe" in file else torch.save)(source.state_dict(), tmp_path / file)
    loaded = encoder(library, "resnet18", pretrained=True, weights=str(tmp_path / file))
    source.fc, images = torch.nn.Identity(), torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(
        loaded(images), source((images - loaded.mean) / loaded.std), atol=1e-4, rtol=1e-4
    )


def test_a_transformers_file_is_fitted_to_the_image_size(tmp_path):
    source = timm.create_model("test_vit")
    torch.save(source.state_dict(), tmp_path / "vit.pth")
    loaded = encoder(name="test_vit", size=64, weights=str(tmp_path / "vit.pth"))
    assert torch.equal(loaded.network.body.cls_token, source.cls_token)


def test_a_file_of_other_weights_is_refused(tmp_path):
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pth")
    (tmp_path / "text.pth").write_text("no weights")
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match="does not hold weights for resnet10t"):
            encoder(weights=str(file))


@pytest.mark.parametrize(
    ("library", "name", "larger", "options", "extra"),
    [
        ("timm", "resnet18", "resnet34", {}, "layer1.2"),
        ("torchvision", "resnet18", "resnet34", {}, "layer1.2"),
        ("timm", "test_vit", "test_vit", {"depth": 7}, "blocks.6"),
        ("timm", "test_resnet", "test_resnet", {"block_args": {"attn_layer": "se"}}, "layer1.0.se"),
    ],
)
def test_a_larger_networks_file_is_refused(library, name, larger, options, extra, tmp_path):
    torch.save(timm.create_model(larger, **options).state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=f"w.pth .* left over, such as {extra}"):
        encoder(library, name, weights=str(tmp_path / "w.pth"))


def test_heads_may_be_left_over(tmp_path):
    source = timm.create_model("test_convnext")
    torch.save(source.state_dict() | {"projector.0.weight": torch.ones(2, 2)}, tmp_path / "w.pth")
    loaded = encoder(name="test_convnext", weights=str(tmp_path / "w.pth"))
    assert torch.equal(loaded.network.body.stem[0].weight, source.stem[0].weight)


def test_only_the_last_blocks_train():
    assert {name.split(".")[0] for name in trainable(encoder(train_blocks=2))} == {"layer3", "layer4"}
    assert {name.split(".")[0] for name in trainable(encoder("torchvision", "resnet18", train_blocks=2))} == {
        "layer4"
    }
    last = trainable(encoder(name="test_vit", train_blocks=1))
    assert {name.split(".")[1] for name in last} == {
        "5",
        "weight",
        "bias",
    }  # the last block, and the final norm
    assert not trainable(encoder(frozen=True))
    with pytest.raises(InputError, match="has 4 blocks"):
        encoder(train_blocks=5)


@pytest.mark.parametrize("frozen", [True, False])
def test_batch_norm_stays_frozen_after_evaluation(frozen):
    network = encoder(freeze_batch_norm=frozen).train().eval().train()
    network(torch.rand(4, 3, 64, 64))
    assert (network.network.body.bn1.running_mean == 0).all() == frozen
    assert ("bn1.weight" in trainable(network)) != frozen


def test_a_size_that_the_network_cannot_take_is_named():
    with pytest.raises(InputError, match=r"cannot take 8 px images.*data.image_size"):
        encoder(name="test_vit", size=8)
