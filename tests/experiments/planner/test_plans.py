"""Whole runs under a fake clock, with tiny transformers in DINOv2's place."""

import re
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pytorch_lightning import Callback
from safetensors.torch import load_file
from torch import nn

import metriclab
from metriclab.cli.main import main
from metriclab.data.decoding import open_image
from metriclab.data.samples import Samples
from metriclab.errors import InputError
from metriclab.experiments.planner import clock, probes
from metriclab.runs.config import flatten
from metriclab.runs.folder import RunFolder

SMALL, REGISTERS = "vit_small_patch14_dinov2.lvd142m", "vit_small_patch14_reg4_dinov2.lvd142m"
CPU = "trainer.accelerator=cpu", "trainer.precision=32"


class Machine:
    """Time passes only in the networks' blocks, in proportion to their work."""

    def __init__(self):
        self.time, self.seconds_per_token, self.downloadable = 1000.0, 3e-5, None

    def work(self, block, inputs):
        self.time += self.seconds_per_token * inputs[0].shape[:2].numel() * (3 if block.training else 1)


@pytest.fixture
def machine(monkeypatch):
    machine, create = Machine(), timm.create_model

    def tiny(name, pretrained=False, **options):
        if pretrained and machine.downloadable is not None and name not in machine.downloadable:
            raise OSError("no network")
        with torch.random.fork_rng():
            torch.manual_seed(len(name))
            model = create(name, **options, embed_dim=16, depth=3, num_heads=2, init_values=1.0)
        for block in model.blocks:
            block.norm1.register_forward_pre_hook(lambda norm, inputs: machine.work(norm, inputs))
        return model

    monkeypatch.setattr(timm, "create_model", tiny)
    monkeypatch.setattr(clock, "now", lambda: machine.time)
    monkeypatch.setattr(
        "metriclab.experiments.planner.backbones.is_downloaded",
        lambda name: machine.downloadable is None or name in machine.downloadable,
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield machine
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label in range(24):
        (place := folder / ("train" if label < 19 else "test") / str(label)).mkdir(parents=True)
        look = random.integers(128, size=(4, 4, 3))
        for shot in range(6):
            pixels = (look + random.integers(128, size=(4, 4, 3))).repeat(8, 0).repeat(8, 1)
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{shot}.png")
    return folder


@pytest.fixture
def run(machine, photos, tmp_path, monkeypatch):
    def command(name, *overrides, code=0):
        monkeypatch.setenv("METRICLAB_CACHE", str(tmp_path / f"cache-{name}"))
        began, words = machine.time, ["data=folder", f"data.root={photos}", *CPU, *overrides]
        assert main(["train", *words, f"run_dir={tmp_path / name}"]) == code
        command.seconds = machine.time - began
        return RunFolder(tmp_path / name)

    return command


def same_weights(first, second):
    first, second = (load_file(run.path / "model.safetensors") for run in (first, second))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize("slowness", [1, 4])
def test_a_run_ends_at_its_limit_and_says_its_plan_first(run, machine, capsys, slowness):
    machine.seconds_per_token *= slowness
    config = run("a", "time_limit=20s").config()
    assert 18 <= run.seconds <= 22
    said = capsys.readouterr().err
    assert said.startswith("Expected time: 20s.\nProbes of ")
    assert f"trainer.max_steps={config['trainer']['max_steps']}" in said
    assert "Cost to serve: " in said
    assert (config["time_limit"], config["choices"]["loss"]) == ("20s", "normalized_softmax")
    assert "auto" not in [flatten(config)[name] for name in config["plan"]]


def test_a_limit_too_short_is_refused_with_one_that_works(run, machine, capsys):
    machine.seconds_per_token *= 4
    assert not run("a", "time_limit=1s", code=2).path.exists()
    least = re.search(r"least that can be met is about (time_limit=(\w+))", capsys.readouterr().err)
    assert run("b", least[1]).finished
    assert run.seconds <= 1.1 * clock.seconds_of(least[2])


def test_what_the_user_set_stays(run):
    typed = {"data.image_size": 42, "backbone.train_blocks": 2, "optimizer.lr": 1e-3, "loss.margin": 0.2}
    typed |= {"batch_size": 12, "backbone.name": REGISTERS, "trainer.max_steps": 3}
    config = flatten(run("a", "time_limit=1m", *(f"{key}={value}" for key, value in typed.items())).config())
    assert typed.items() <= config.items()
    assert (config["choices.loss"], config["per_class"]) == ("weighted_triplet", 4)
    assert not typed.keys() & config["plan"]


def test_an_interrupted_run_and_the_stored_config_give_the_same_model(run, machine, photos, tmp_path):
    class Stop(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7:
                raise OSError("the power failed")

    overrides = {"trainer.checkpoint_minutes": 0, "trainer.precision": 32, "trainer.accelerator": "cpu"}
    with pytest.raises(Exception, match="the power failed"):
        metriclab.train(
            photos, time_limit="12s", run_dir=tmp_path / "a", callbacks=[Stop()], overrides=overrides
        )
    planned = RunFolder(tmp_path / "a").config()
    machine.seconds_per_token *= 50  # a new plan would differ
    resumed = run("a", "time_limit=12s")
    assert resumed.config() == planned
    assert main(["train", "-cd", str(resumed.path), "-cn", "config", f"run_dir={tmp_path / 'b'}"]) == 0
    assert same_weights(resumed, RunFolder(tmp_path / "b"))
    run("a", "time_limit=13s", code=2)


def test_a_machine_that_slows_down_still_ends_in_time_and_can_repeat_the_run(machine, photos, tmp_path):
    class SlowDown(Callback):
        def on_train_batch_end(self, *_):
            machine.time += 0.3

    began, overrides = machine.time, {"trainer.precision": 32, "trainer.accelerator": "cpu"}
    cut = metriclab.train(
        photos, time_limit=20, run_dir=tmp_path / "a", callbacks=[SlowDown()], overrides=overrides
    )
    assert machine.time - began <= 22
    config = cut.config()
    assert cut.curves()[-1]["step"] == config["trainer"]["max_steps"] < config["scheduler"]["total_steps"]
    assert main(["train", "-cd", str(cut.path), "-cn", "config", f"run_dir={tmp_path / 'b'}"]) == 0
    assert same_weights(cut, RunFolder(tmp_path / "b"))


def test_with_no_limit_the_plan_depends_on_the_data_alone(run, machine):
    first = run("a", "trainer.max_steps=4")
    machine.seconds_per_token *= 30
    second = run("b", "trainer.max_steps=4", "trainer.precision=32")
    assert "backbone.name" in first.config()["plan"]
    assert same_weights(first, second)


def test_no_probe_reads_a_test_photo(run, monkeypatch):
    read, features, image = set(), probes.Probes._features, Samples.image

    def watched(self, *args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Samples, "image", lambda it, row: read.add(it.paths[row]) or image(it, row))
            return features(self, *args, **options)

    monkeypatch.setattr(probes.Probes, "_features", watched)
    run("a", "trainer.max_steps=1")
    assert {path.partition("/")[0] for path in read} == {"train"}


def test_a_clearly_better_probe_decides_the_backbone(run, monkeypatch):
    look_at = probes.Probes.look_at

    def favouring(self, name, *args):
        found, _ = look_at(self, name, *args)
        return type(found)(**vars(found) | {"score": 60 if name == REGISTERS else 30}), 0.3

    monkeypatch.setattr(probes.Probes, "look_at", favouring)
    assert run("a", "time_limit=30s", "trainer.max_steps=2").config()["backbone"]["name"] == REGISTERS


def test_offline_it_chooses_among_the_weights_at_hand(run, machine, capsys):
    machine.downloadable = {REGISTERS}
    assert run("a", "trainer.max_steps=2").config()["backbone"]["name"] == REGISTERS
    assert "among the weights at hand" in capsys.readouterr().err
    machine.downloadable = set()
    run("b", code=2)
    assert f"Could not load {SMALL}" in capsys.readouterr().err


def test_the_jobs_of_a_sweep_share_one_plan(run, machine, tmp_path):
    run("a", "-m", "time_limit=12s", "seed=0,1")
    machine.seconds_per_token *= 2
    run("a", "-m", "time_limit=12s", "seed=0,1,2")
    configs = [flatten(RunFolder(tmp_path / f"a/seed={seed}").config()) for seed in range(3)]
    plans = [{name: config[name] for name in config["plan"]} for config in configs]
    assert plans[0] == plans[1] == plans[2]


def test_tuning_writes_the_chosen_backbone_and_takes_no_limit(machine, photos, tmp_path, capsys):
    words = ["tune", "data=folder", f"data.root={photos}", *CPU, "trainer.max_steps=2", "tune.trials=1"]
    words += ["tune.seeds=1", f"run_dir={tmp_path}/a"]
    assert main([*words, "time_limit=1m"]) == 2
    assert "tune.trials" in capsys.readouterr().err
    assert main(words) == main(words) == 0
    assert "name: vit_small" in next(tmp_path.glob("a/configs/experiment/*.yaml")).read_text()


def test_init_from_takes_its_runs_backbone_and_size(run):
    parent = run("a", f"backbone.name={REGISTERS}", "data.image_size=42", "trainer.max_steps=2")
    config = run("b", f"init_from={parent.path}", "trainer.max_steps=2").config()
    assert (config["backbone"]["name"], config["data"]["image_size"]) == (REGISTERS, 42)


def test_photos_too_few_to_probe_still_train(run, photos, tmp_path):
    for label in "012":
        shutil.copytree(photos / "train" / label, tmp_path / "few" / label)
    few = (
        f"data.root={tmp_path / 'few'}",
        "data.val_fraction=0",
        "data.test_fraction=0",
        "trainer.max_steps=2",
    )
    assert run("a", *few).config()["choices"]["loss"] == "weighted_triplet"


def test_a_limit_sets_the_steps_of_the_users_own_network(machine, photos, tmp_path):
    class Slow(nn.Conv2d):
        def forward(self, images):
            if not torch.compiler.is_compiling():
                machine.time += 0.005 * len(images)
            return super().forward(images)

    network, began = Slow(3, 8, 8, 8), machine.time
    overrides = {"data.image_size": 16, "trainer.accelerator": "cpu", "trainer.precision": 32}
    run = metriclab.train(photos, backbone=network, time_limit="30s", run_dir=tmp_path, overrides=overrides)
    assert run.config()["trainer"]["max_steps"] > 30
    assert machine.time - began <= 33


def test_a_wrong_limit_is_refused_before_any_data_is_read(tmp_path):
    with pytest.raises(InputError, match="time_limit must be"):
        metriclab.train(tmp_path, time_limit="soon")


def test_a_check_that_would_outlast_the_limit_is_not_waited_for(run, machine, monkeypatch, capsys):
    opened = []

    def slowly(path):
        machine.time += 1
        opened.append(path)
        return open_image(path)

    monkeypatch.setattr("metriclab.data.file_scan.open_image", slowly)
    monkeypatch.setattr("metriclab.data.file_scan.in_threads", map)
    run("a", "time_limit=30s", code=2)
    assert "The least that can be met" in capsys.readouterr().err
    assert len(opened) < 50


def test_a_limit_fills_the_time_with_vectors_too(machine, vectors, tmp_path, monkeypatch):
    def backward(loss):
        machine.time += 0.02
        torch.autograd.backward(loss)

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    began = machine.time
    assert main(["train", *vectors, *CPU, "time_limit=10s", f"run_dir={tmp_path}"]) == 0
    assert 8.5 <= machine.time - began <= 10


def test_jobs_with_other_test_photos_or_other_open_settings_plan_for_themselves(run, tmp_path, capsys):
    run("a", "-m", "trainer.max_steps=2", "data.detect_catch_all=true,false", "backbone.frozen=true,false")
    assert capsys.readouterr().err.count("Expected time") == 4
    tuned = [RunFolder(path).config() for path in tmp_path.glob("a/*frozen=[fF]alse*")]
    assert [config["choices"]["loss"] for config in tuned] == ["normalized_softmax"] * 2


def test_epochs_that_the_user_set_are_of_all_photos(run):
    config = run("a", "time_limit=1m", "trainer.max_epochs=2").config()
    assert not {"data.train_images", "trainer.max_steps"} & set(config["plan"])


def test_a_transformer_is_probed_at_whole_patches(run, capsys):
    run("a", "time_limit=10m", "backbone.name=vit_small_patch16_224.dino", "trainer.max_steps=1")
    assert "at 160 px" in capsys.readouterr().err
