import pytest

from metriclab.choices import config_groups
from metriclab.errors import InputError
from metriclab.experiments.config import compose_config
from metriclab.experiments.sections import check_plain_values
from metriclab.experiments.settings import Settings

NEEDS = {
    "data=dataset": "data._target_=torchvision.datasets.FakeData",
    "data": "data.root=somewhere",
    "backbone=timm": "backbone.name=resnet18",
    "backbone=torchvision": "backbone.name=resnet18",
}
CHOICES = [
    f"{group}={choice}"
    for group, choices in config_groups().items()
    for choice in choices
    if group
    in (
        "data",
        "backbone",
        "head",
        "optimizer",
        "trainer",
        "evaluator",
        "logger",
        "scheduler",
        "sampler",
        "callbacks",
    )
]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes(choice):
    group, name = choice.split("=")
    needed = [] if choice == "data=glyphs" else [NEEDS[key] for key in (choice, group) if key in NEEDS][:1]
    assert Settings.of(compose_config([choice, *needed])).config["choices"][group] == name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("miner=semi-hard", "Did you mean 'semi_hard'"),
        ("loss.margn=0.1", "Did you mean 'loss.margin'"),
        ("+loss.margn=0.1", "Did you mean 'loss.margin'"),
        ("miner=random miner.per_ancor=2", "Did you mean 'miner.per_anchor'"),
        ("los=lmnn", "Did you mean 'loss'"),
        ("+sed=1", "Did you mean 'seed'"),
        ("max_steps=3", "trainer.max_steps"),
        ("+trainer.epochs=3", "Unknown setting 'trainer.epochs'"),
        ("+data.imagesize=3", "Unknown setting 'data.imagesize'"),
        ("loss=normalized_softmax miner=semi_hard", "scores classes"),
        ("data=cub", "needs a value for data.root"),
        ("data=vectors data.root=x data.image_size=64", "Unknown setting 'data.image_size'"),
        ("backbone=timm backbone.name=resnet1", "Did you mean 'resnet1"),
        ("backbone=timm backbone.name=resnet18.tv_in2k", "Did you mean 'resnet18.tv_in1k'"),
        ("backbone=resnet18 backbone.weights=nowhere.pt", "no file nowhere.pt"),
        ("optimizer.lr=fast", "optimizer.lr must be a valid number or 'auto', not 'fast'"),
        ("optimizer.lr=-1", "optimizer.lr must be 0 or more"),
        ("loss.margin=big", "loss.margin must be a valid number"),
        ("batch_size=0", "batch_size must be from 2"),
        ("batch_size=1.5", "batch_size must be a valid integer"),
        ("seed=true", "seed must be a valid integer"),
        ("backbone.frozen=no", "backbone.frozen must be a valid boolean"),
        ("trainer.max_steps=-1", "trainer.max_steps must be 0 or more"),
        ("trainer.precision=8", "trainer.precision must be"),
        ("head.pooling=mean", "head.pooling must be"),
        ("loss._target_=no.such.Loss", "cannot import no.such.Loss"),
        ("loss=null", "Unknown loss 'null'"),
        ("data.image_size=0", "image size must be"),
        ("data.root=photos", "add data=folder"),
        ("seed=1,2", "-m"),
        ("lmnn", "name=value"),
        ("data=folder data.root=", "data.root is empty"),
        ("init_from=''", "init_from is empty"),
        ("epochs=3", "Did you mean 'trainer.max_epochs'"),
        ("+lr=3", "Did you mean 'optimizer.lr'"),
        ("optimizer.schedule=constant", "Did you mean 'scheduler'"),
        ("trainer.detect_anomaly=true", r"write \+trainer.detect_anomaly="),
        ("+trainer.detect_anomly=true", "Did you mean 'trainer.detect_anomaly'"),
        ("miner=stochastic_class +miner.bta=2", "Did you mean 'miner.beta'"),
        ("callbacks=early_stoping", "Did you mean 'early_stopping'"),
        ("scheduler=step scheduler.gama=0.5", "Did you mean 'scheduler.gamma'"),
        ("data.batch_size=3", "Did you mean 'batch_size'"),
        ("nonsense=3", "--cfg lists"),
        ("backbone=resnet34", "backbone=timm"),
    ],
)
def test_mistakes_are_refused_before_any_data_is_read(overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        Settings.of(compose_config(overrides.split()))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "path", ["/photos/Vögel (2024), neu", "a=b/${x}", "2024", "C:\\photos\\new", "it's [1]"]
)
def test_paths_are_literal(path):
    config = compose_config(["data=folder", f"data.root={path}", f"run_dir={path}"])
    assert config["data"]["root"] == config["run_dir"] == path


def test_null_turns_a_choice_off():
    assert compose_config(["logger=null", "experiment=null"])["choices"] == compose_config([])["choices"]


@pytest.mark.parametrize(
    "choice",
    ["loss=multi_similarity", "scheduler=cosine", "callbacks=none", "callbacks=early_stopping", "head=none"],
)
def test_a_part_that_replaces_a_recipes_has_only_its_own_settings(choice):
    group = choice.partition("=")[0]
    config = Settings.of(compose_config(["experiment=cub_published", "data.root=x", choice])).config
    assert config[group].keys() == compose_config([choice])[group].keys()


def test_a_recipe_keeps_what_suits_the_new_part_and_never_undoes_a_choice():
    def composed(recipe, *overrides):
        return compose_config([f"experiment={recipe}", "data.root=x", *overrides])

    assert composed("cub_published", "loss=arcface")["loss"]["scale"] == 32
    assert composed("cub_published", "data=folder")["data"]["augmentation"]["min_area"] == 0.08
    assert composed("cars_best", "backbone=dinov2_small")["backbone"]["name"].startswith("vit_small")
    assert composed("cars_best", "backbone=timm")["backbone"]["name"].startswith("vit_base")
    assert composed("cub_published", "head=gem")["head"]["pooling"] == "gem"
    head = composed("cub_published", "head=whitening")["head"]
    assert (head["pooling"], head["dim"], head["fit_images"]) == ("avg_max", 512, 2048)
    assert "features" not in composed("stochastic_class_paper", "data=cub", "sampler=shuffled")["sampler"]
    with pytest.raises(InputError, match=r"Unknown setting 'loss\.scale'"):
        Settings.of(composed("cub_published", "loss=multi_similarity", "loss.scale=3"))


@pytest.mark.parametrize("choice", ["miner=semi_hard", "loss=supcon", "loss=arcface"])
def test_a_recipes_settings_for_its_default_miner_go_with_that_miner(choice, tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults: [override /loss: contrastive]\nminer: {epsilon: 0.3}\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    assert compose_config(["experiment=mine"], tmp_path)["miner"]["epsilon"] == 0.3
    assert "epsilon" not in (compose_config(["experiment=mine", choice], tmp_path).get("miner") or {})


def test_a_recipe_may_leave_a_choice_to_the_user(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults:\n  - override /loss: ???\nseed: 3\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    config = compose_config(["experiment=mine", "loss=arcface"], tmp_path)
    assert (config["choices"]["loss"], config["seed"]) == ("arcface", 3)


def test_the_early_check_accepts_parts_and_any_path():
    config = compose_config(["run_dir=my_target_1"])
    config["data"]["transform"] = {"_target_": "not.imported.Yet"}
    check_plain_values(config)
    with pytest.raises(InputError, match="seed must be"):
        check_plain_values(config | {"seed": -1})


def test_auto_miner_takes_overrides():
    config = compose_config(["loss=contrastive", "miner.epsilon=0.3"])
    assert config["miner"]["epsilon"] == 0.3


def test_photos_get_a_pretrained_backbone_and_glyphs_need_no_download():
    assert compose_config(["data=folder", "data.root=x"])["backbone"]["pretrained"]
    assert not compose_config([])["backbone"]["pretrained"]
    assert compose_config(["backbone=resnet18"])["backbone"]["name"].startswith("resnet18")


def test_own_config_with_a_built_in_name_is_refused(tmp_path):
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss" / "lmnn.yaml").write_text("margin: 1\n")
    with pytest.raises(InputError, match="name of a built-in"):
        compose_config(["loss=lmnn"], tmp_path)


def test_of_two_values_for_a_path_the_last_counts():
    for first, last, expected in [("a,b.pt", "null", None), ("null", "a,b.pt", "a,b.pt")]:
        config = compose_config([f"backbone.weights={first}", f"backbone.weights={last}"])
        assert config["backbone"]["weights"] == expected
