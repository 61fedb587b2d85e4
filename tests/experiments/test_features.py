import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from metriclab.data import decoding
from metriclab.data.check import check_samples
from metriclab.data.readers.folder import read_folder
from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.experiments import features
from metriclab.experiments.config import compose_config
from metriclab.experiments.experiment import build_experiment
from metriclab.experiments.features import FeatureCache
from metriclab.experiments.resolve import Facts, resolve
from metriclab.experiments.settings import Settings
from metriclab.models.backbone import Backbone
from metriclab.models.batches import Images
from metriclab.models.embedder import FrozenBlocks
from metriclab.runs.model import load_model
from metriclab.training.distributed import Rank

CPU = Rank(torch.device("cpu"))


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(24, 40, 3), dtype=np.uint8)).save(path)


def encoder(seed=0, pooling="native", size=16, resize="squash"):
    torch.manual_seed(seed)
    return Backbone("metriclab", "tiny", pretrained=False, frozen=True).encoder(pooling, size, resize)


def cut_before(blocks, pooling):
    backbone = Backbone("timm", "test_vit", False)
    backbone.freeze(network := backbone.encoder(pooling, 32, "squash"), blocks, 0, False)
    return network


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / "cache"))
    for number in range(6):
        draw(tmp_path / "photos" / str(number % 2) / f"{number}.bmp", number)
    return lambda: check_samples(read_folder(tmp_path / "photos")).samples


def embedded(network, samples, rank=CPU):
    """The features, checked against a fresh pass, and how many images went through the network for them."""
    expected = FeatureCache(network, rank, enabled=False).features(samples, "")
    counts, embed = [], Rank.embed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rank, "embed", lambda *args: counts.append(len(args[3])) or embed(*args))
        torch.testing.assert_close(FeatureCache(network, rank).features(samples, ""), expected)
    return sum(counts)


def test_images_are_embedded_once_in_any_order_or_subset(photos):
    assert embedded(encoder(), photos().take([4, 1])) == 2
    assert embedded(encoder(), photos()) == 4
    assert embedded(encoder(), photos().take([5, 0, 3])) == 0


def test_a_changed_image_or_box_is_embedded_again(photos, tmp_path):
    embedded(encoder(), photos())
    draw(tmp_path / "photos" / "0" / "2.bmp", 99)  # the same name and size
    assert embedded(encoder(), photos()) == 1
    assert embedded(encoder(), replace(photos(), boxes=np.tile([0.0, 0, 20, 20], (6, 1)))) == 6


@pytest.mark.parametrize("change", [{"seed": 1}, {"pooling": "max"}, {"size": 24}, {"resize": "crop"}])
def test_other_weights_or_transforms_get_their_own_features(change, photos):
    embedded(encoder(), photos())
    assert embedded(encoder(**change), photos()) == 6


def test_another_precision_gets_its_own_features(photos):
    embedded(encoder(), photos())
    assert embedded(encoder(), photos(), replace(CPU, dtype=torch.bfloat16)) == 6


def test_a_damaged_file_is_computed_anew(photos, tmp_path):
    embedded(encoder(), photos())
    (stored,) = (tmp_path / "cache" / "features").glob("*/*.arrays")
    stored.write_bytes(stored.read_bytes()[:500])
    assert embedded(encoder(), photos()) == 6


def transformer():
    torch.manual_seed(0)
    return cut_before(2, "native")


@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("while_decoding", [False, True])
def test_a_photo_edited_during_a_run_misleads_no_later_run(tokens, while_decoding, photos, tmp_path):
    def features_of(samples, enabled=True):
        return FeatureCache(transformer(), CPU, enabled, tokens and enabled).features(samples, "")

    def undoing(image):
        draw(photo, 2)
        return convert(image)

    checked, photo, convert = photos(), tmp_path / "photos" / "0" / "2.bmp", decoding.to_rgb
    draw(photo, 99)
    time.sleep(0.03)
    with pytest.MonkeyPatch.context() as patch:
        if while_decoding:
            patch.setattr(decoding, "to_rgb", lambda image: undoing(image.copy()))
        features_of(checked.take([1]))
    for seed in (2, 99):
        draw(photo, seed)
        torch.testing.assert_close(features_of(photos()), features_of(photos(), False), atol=5e-3, rtol=0)


def test_runs_share_the_cache_at_once(photos):
    samples, caches = photos(), [FeatureCache(encoder(), CPU) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda cache: cache.features(samples, ""), caches))
    for result in results:
        torch.testing.assert_close(result, results[0])
    assert embedded(encoder(), samples) == 0


def test_cached_features_train_as_the_frozen_backbone_would(train, few_glyphs, capsys):
    frozen = (*few_glyphs, "backbone.frozen=true", "data.augmentation=null", "optimizer=sgd")
    cached = train(*frozen)
    assert "no augmentation" in capsys.readouterr().err
    live = train(*frozen, "data.cache_features=false")
    assert cached.curves()[-1] == pytest.approx(live.curves()[-1], rel=1e-2)


TRANSFORMER = (
    "backbone=timm",
    "backbone.name=test_vit",
    "backbone.pretrained=false",
    "backbone.train_blocks=2",
)


def test_cached_tokens_train_as_their_images_would_and_are_computed_once(train, few_glyphs, monkeypatch):
    settings = (*few_glyphs, *TRANSFORMER, "data.augmentation=null", "optimizer=sgd", "data.val_fraction=0")
    live, cached = train(*settings, "data.cache_tokens=false"), train(*settings, "data.cache_tokens=true")
    assert cached.curves()[-1] == pytest.approx(live.curves()[-1], rel=1e-2)

    counts, forward = [], FrozenBlocks.forward
    monkeypatch.setattr(FrozenBlocks, "forward", lambda *args: counts.append(len(args[1])) or forward(*args))
    assert train(*settings, "data.cache_tokens=true").curves() == cached.curves()
    assert max(counts, default=0) <= 1  # a look at their size


def test_tokens_come_in_parts_and_differ_by_cut(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_FILE_BYTES", 1500)
    for blocks in (1, 2):
        torch.manual_seed(0)
        network = cut_before(blocks, "native")
        images = Images(photos().image, network.spec.preprocessing).load(np.arange(6))
        found = FeatureCache(network, CPU, tokens=True).tokens(photos(), "").load(np.arange(6))
        torch.testing.assert_close(found, FrozenBlocks(network)(images), atol=1e-3, rtol=1e-3)
    assert len(list((tmp_path / "cache" / "tokens").glob("*/*.arrays"))) == 6


def test_tokens_are_shared_by_poolings_and_by_other_weights_above_the_cut(photos, tmp_path):
    for pooling in ("native", "gem"):
        torch.manual_seed(0)
        network = cut_before(2, pooling)
        network.network.body.norm.bias.data += len(pooling)
        FeatureCache(network, CPU, tokens=True).features(photos(), "")
    assert [len(list((tmp_path / "cache" / kind).glob("*/*"))) for kind in ("tokens", "features")] == [1, 2]


def test_tokens_that_the_disk_cannot_hold_stay_in_memory_or_are_refused(
    train, few_glyphs, monkeypatch, tmp_path
):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    settings = (*few_glyphs, *TRANSFORMER, "data.augmentation=null", "data.cache_tokens=true")
    assert train(*settings).finished and not list((tmp_path / "cache" / "tokens").glob("*/*"))
    monkeypatch.setattr(features, "AUTO_CACHE_BYTES", 2000)
    with pytest.raises(InputError, match=r"GB free.*data.cache_tokens=false"):
        train(*settings)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("", (4, 0.5, True)),
        ("backbone.train_blocks=null", (None, 0, False)),
        ("backbone.frozen=true", (None, 0, False)),
        ("backbone.pretrained=false", (None, 0, False)),
        ("data.augmentation.min_area=0.5", (4, 0.5, False)),
        ("data.augmentation.flip=true", (4, 0.5, True)),
        ("data.cache_features=false", (4, 0.5, False)),
        ("backbone=resnet18", (None, 0, False)),
    ],
)
def test_only_a_pretrained_transformer_trains_in_part_by_default(extra, expected, tmp_path):
    for number in range(40):
        draw(tmp_path / str(number % 10) / f"{number}.bmp", number)
    config = compose_config(["data=folder", f"data.root={tmp_path}", *extra.split()])
    settled = build_experiment(Settings.of(config), download=False).resolved.config
    backbone = settled["backbone"]
    assert (backbone["train_blocks"], backbone["drop_tokens"], settled["data"]["cache_tokens"]) == expected


def test_many_tokens_are_cached_only_on_request():
    def cached(train, held_out, *overrides, blocks=12):
        settings = Settings.of(compose_config(["data=folder", "data.root=photos", *overrides]))
        facts = Facts(
            train, held_out, 10, 384, image_size=32, transformer_blocks=blocks, token_bytes=(640, 640)
        )
        return resolve(settings, facts).cache_tokens

    assert cached(10**6, 0)
    assert not cached(10, 10**7)
    assert cached(10, 10**7, "data.cache_tokens=true")
    with pytest.raises(InputError, match="first blocks do not train"):
        cached(10, 0, "data.cache_tokens=true", blocks=0)
    with pytest.raises(InputError, match="cannot be cropped"):
        cached(10, 0, "data.cache_tokens=true", "data.augmentation.min_area=0.3")


@pytest.mark.parametrize("model", [(), ("backbone.frozen=true",), (*TRANSFORMER, "data.cache_tokens=true")])
def test_only_training_images_take_the_train_size(model, train, few_glyphs, monkeypatch, tmp_path):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / "cache"))
    sizes, load, decode, labels = defaultdict(set), Images.load, Samples._copy, set()

    def watched(self, *args):
        labels.clear()
        batch = load(self, *args)
        sizes[batch.shape[-1]] |= labels
        return batch

    monkeypatch.setattr(Images, "load", watched)
    monkeypatch.setattr(Samples, "_copy", lambda self, row: labels.add(self.labels[row]) or decode(self, row))
    small = ("data.train_size=16", "data.augmentation=null", "trainer.workers=0")
    run = train(*few_glyphs, *model, *small)
    splits = run.record()["splits"]
    assert len(sizes[16]) == splits["train"]["classes"] and not sizes[16] & sizes[32]
    assert len(sizes[32]) == splits["val"]["classes"] + splits["test"]["classes"]
    assert load_model(run.path).encoder.spec.preprocessing.size == 32


@pytest.mark.parametrize(("size", "cause"), [(0, "train_size"), (8, "cannot take 8 px")])
def test_a_train_size_that_cannot_serve_is_refused(size, cause, train, few_glyphs):
    with pytest.raises(InputError, match=cause):
        train(*few_glyphs, *TRANSFORMER, f"data.train_size={size}")


def test_a_sample_of_the_training_images_is_all_that_is_embedded(train, few_glyphs, monkeypatch, tmp_path):
    monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / "cache"))
    settings = (*few_glyphs, *TRANSFORMER, "data.augmentation=null", "data.cache_tokens=true")
    run = train(*settings, "data.train_images=40")
    splits, files = run.record()["splits"], (tmp_path / "cache" / "tokens").glob("*/*")
    held_out = splits["val"]["images"] + splits["test"]["images"]
    assert sum(len(np.load(file)) for file in files) == 40 + held_out
    # The held-out parts are the same, so a report compares it with a run on all images.
    assert run.record()["fingerprint"] == train(*few_glyphs, "trainer.max_steps=0").record()["fingerprint"]
