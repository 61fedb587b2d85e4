import numpy as np
import pytest
import torch
from PIL import Image

from metriclab import evaluate, load
from metriclab.cli.main import main
from metriclab.errors import InputError
from metriclab.evaluation import Evaluator
from metriclab.runs.folder import RunFolder
from metriclab.runs.model import load_model

FAST = ("optimizer.lr=0.02", "trainer.max_steps=50")


def gain(folder):
    metrics = folder.metrics()
    return metrics["test"]["map@r"] - metrics["baseline"]["map@r"]


def test_default_network_beats_its_untrained_self_on_unseen_classes(train):
    run = train("data.classes=80", "trainer.max_steps=120")
    metrics = run.metrics()
    assert metrics["test"]["recall@1"] > metrics["baseline"]["recall@1"] + 0.2
    assert not metrics["test_classes_seen"]
    with np.load(run.embeddings_file("test")) as test, np.load(run.embeddings_file("val")) as val:
        assert evaluate(test["embeddings"], test["labels"]) == metrics["test"]
        assert not set(test["labels"]) & set(val["labels"])
    best = max(run.curves(), key=lambda row: row.get("val/map@r", 0))
    assert (metrics["step"], metrics["val"]["map@r"]) == (best["step"], best["val/map@r"])


def test_a_seed_decides_the_result(train, few_glyphs):
    first, again, other = (train(*few_glyphs, f"seed={seed}") for seed in (1, 1, 2))
    assert first.curves() == again.curves() != other.curves()
    assert first.record()["fingerprint"] == other.record()["fingerprint"]


@pytest.fixture
def perfect(tmp_path):
    """Vectors that training can only make worse."""
    labels = np.repeat(np.arange(30), 6)
    vectors = np.eye(30)[labels] + 0.01 * np.random.default_rng(0).normal(size=(180, 30))
    np.savez(tmp_path / "v.npz", embeddings=vectors, labels=labels)
    return "data=vectors", f"data.root={tmp_path / 'v.npz'}", "trainer.max_steps=5"


def test_baseline_is_kept_when_training_does_harm(train, perfect):
    run = train(*perfect, "optimizer.lr=5")
    metrics = run.metrics()
    assert (metrics["step"], metrics["kept"], metrics["test"]) == (0, "baseline", metrics["baseline"])
    assert load_model(run.path).head.projection is None


def test_the_kept_model_has_the_shape_asked_for_even_if_the_baseline_is_better(train, perfect):
    run = train(*perfect, "head.dim=2")
    with np.load(run.embeddings_file("test")) as test:
        assert test["embeddings"].shape[1] == load(run.path).dim == 2
        assert evaluate(test["embeddings"], test["labels"]) == run.metrics()["test"]
    assert run.metrics()["test"]["map@r"] < run.metrics()["baseline"]["map@r"] == 1


@pytest.mark.parametrize(
    "command", ["train -m optimizer.lr=5,50", "tune optimizer.lr=interval(5,50) tune.trials=2 tune.seeds=1"]
)
def test_sweeps_and_trials_show_what_training_reached(command, perfect, tmp_path):
    assert main([*command.split(), *perfect, f"run_dir={tmp_path / 'sweep'}"]) == 0
    runs = [RunFolder(path.parent) for path in (tmp_path / "sweep").rglob("metrics.json")]
    assert len(runs) >= 2
    for run in runs:
        assert run.metrics()["step"] > 0
        assert run.metrics()["val"]["map@r"] == max(row["val/map@r"] for row in run.curves()[1:])


def test_a_kept_baseline_has_the_weights_it_came_with(train, few_glyphs, monkeypatch):
    monkeypatch.setattr(Evaluator, "retrieval", lambda *_, **__: {"map@r": 0.5})  # so that no step beats it
    untouched, harmed = train(*few_glyphs, "trainer.max_steps=0"), train(*few_glyphs)
    assert harmed.metrics()["kept"] == "baseline"
    torch.testing.assert_close(load_model(harmed.path).state_dict(), load_model(untouched.path).state_dict())


def test_without_validation_the_last_step_is_kept(train, vectors):
    run = train(*vectors, *FAST, "data.val_fraction=0")
    assert (run.metrics()["step"], run.metrics()["val"]) == (50, None)
    assert run.record()["splits"]["train"]["classes"] == 67


def test_final_model_on_all_the_data(train, few_glyphs):
    run = train(*few_glyphs, "data.val_fraction=0", "data.test_fraction=0")
    assert run.record()["splits"] == {"train": {"images": 180, "classes": 30}}
    assert [run.metrics()[part] for part in ("val", "test", "baseline")] == [None] * 3
    assert load_model(run.path).head.projection is not None


def test_test_can_be_left_unscored(train, vectors):
    run = train(*vectors, *FAST, "score_test=false")
    assert run.metrics()["test"] is None
    assert not run.embeddings_file("test").exists()


def test_queries_search_the_gallery(train, tmp_path):
    rows = ["path,label,split"]
    for label in range(16):
        for shot in range(4):
            pixels = np.random.default_rng(label).integers(200, size=(8, 8, 3), dtype=np.uint8) + shot
            Image.fromarray(pixels).save(tmp_path / f"{label}-{shot}.png")
            rows.append(
                f"{label}-{shot}.png,{label},{'train' if label < 12 else 'gallery' if shot else 'query'}"
            )
    (tmp_path / "photos.csv").write_text("\n".join(rows))
    run = train(
        "data=csv",
        f"data.root={tmp_path / 'photos.csv'}",
        "backbone=tiny",
        "batch_size=8",
        "trainer.max_steps=2",
    )
    assert run.metrics()["test"]["queries"] == 4
    assert len(np.load(run.embeddings_file("gallery"))["labels"]) == 12


@pytest.mark.parametrize("head", ["whitening", "lmnn"])
def test_fitted_heads_work_alone_and_as_a_start(head, train, vectors):
    alone = train(*vectors, f"head={head}", "trainer.max_steps=0")
    assert alone.metrics()["step"] == 0
    assert gain(alone) > 0.15
    trained = train(*vectors, f"head={head}", "trainer.max_steps=20")
    assert (
        trained.curves()[0]["val/map@r"]
        == alone.metrics()["val"]["map@r"]
        <= trained.metrics()["val"]["map@r"]
    )


def test_shrinkage_is_chosen_on_validation(train, vectors):
    def score(shrinkage):
        run = train(*vectors, "head=whitening", f"head.shrinkage={shrinkage}", "trainer.max_steps=0")
        return run.metrics()["val"]["map@r"]

    assert score("[100,0.1,10]") == score(0.1) > score(100)


@pytest.mark.parametrize("head", ["avg", "max", "gem", "second_order"])
def test_every_pooling_trains_and_is_stored(head, train, few_glyphs):
    run = train(*few_glyphs, f"head={head}", "data.val_fraction=0")
    model = load_model(run.path)
    assert model.encoder.spec.pooling == head
    torch.testing.assert_close(model(torch.rand(2, 3, 32, 32)).norm(dim=1), torch.ones(2))


@pytest.mark.parametrize(
    "extra", ["optimizer=sgd optimizer.lr=1", "memory=256", "memory=256 miner=stochastic_class"]
)
def test_other_ways_to_train_learn(extra, train, vectors):
    assert gain(train(*vectors, *FAST, *extra.split())) > 0.15


def test_parts_of_a_loss_are_logged_apart(train, vectors):
    row = train(*vectors, *FAST, "loss=lmnn", "loss.mu=0.75").curves()[-1]
    assert row["train/loss"] == pytest.approx(0.25 * row["train/pull"] + 0.75 * row["train/push"], rel=1e-5)


def test_a_sum_takes_its_terms_and_weights_from_overrides(train, vectors):
    sum_of_two = ("loss=sum", "loss@loss.terms.second=caffe_euclidean", "loss.weights.second=0.5")
    row = train(*vectors, *FAST, *sum_of_two).curves()[-1]
    assert row["train/loss"] == pytest.approx(row["train/first"] + 0.5 * row["train/second"], rel=1e-5)


def test_proxies_train_at_their_own_rate_and_are_saved(train, vectors):
    def proxies(steps, rate):
        run = train(
            *vectors,
            "loss=normalized_softmax",
            f"trainer.max_steps={steps}",
            f"optimizer.loss_lr={rate}",
            "trainer.keep_checkpoint=true",
        )
        return torch.load(run.checkpoint, weights_only=True)["state_dict"]["loss.weight"]

    assert torch.equal(proxies(1, 0), proxies(3, 0))
    assert not torch.equal(proxies(3, 0), proxies(3, 0.01))


def test_a_proxy_loss_lends_its_proxies_as_signatures(train, vectors):
    def loss_weights(loss):
        run = train(
            *vectors,
            f"loss={loss}",
            "miner=stochastic_class",
            "trainer.max_steps=2",
            "trainer.keep_checkpoint=true",
        )
        return [
            name
            for name in torch.load(run.checkpoint, weights_only=True)["state_dict"]
            if name.startswith("loss")
        ]

    assert loss_weights("proxy_anchor") == ["loss.weight"]
    assert loss_weights("lmnn") == ["loss.terms.signature.weight"]


def test_mined_batches_are_harder_than_random_ones(train, vectors):
    def hardness(miner):
        rows = train(*vectors, *FAST, "batch_size=16", "trainer.log_every=1", f"miner={miner}").curves()[1:]
        return np.mean([row["train/hard_triplets"] for row in rows])

    assert hardness("stochastic_class") > 1.5 * hardness("all")


@pytest.mark.parametrize("target", ["pytorch_metric_learning.losses.CircleLoss", "spread.Spread"])
def test_a_foreign_loss_plugs_in(target, train, vectors, tmp_path):
    (tmp_path / "own" / "loss").mkdir(parents=True)
    (tmp_path / "own" / "loss" / "mine.yaml").write_text(f"_target_: {target}\n")
    (tmp_path / "own" / "spread.py").write_text(
        "import torch\n"
        "class Spread(torch.nn.Module):\n"
        "    def forward(self, embeddings, labels):\n"
        "        shares = (10 * embeddings @ embeddings.T).log_softmax(1)\n"
        "        return -shares[labels[:, None] == labels].mean()\n"
    )
    assert gain(train(*vectors, *FAST, "loss=mine", config_dir=tmp_path / "own")) > 0.15


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("per_class=1", "needs per_class from 2"),
        ("loss=arcface memory=64", "pair and triplet losses only"),
        ("head.frozen=true", "nothing can learn"),
        ("backbone=tiny", "takes no backbone"),
        ("head=gem", "no pooling"),
        ("loss.margin=-1", "margin"),
        ("head=lmnn head.dim=64", "only 24 dimensions"),
    ],
)
def test_settings_without_a_meaning_leave_no_folder(extra, message, train, vectors, tmp_path):
    with pytest.raises(InputError, match=message):
        train(*vectors, *extra.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "folder", "test_images"), [("cub", "CUB_200_2011", 5924), ("cars", "cars196", 8131)]
)
def test_benchmarks_train_on_their_class_disjoint_split(data, folder, test_images, train, real_data):
    small = (
        "backbone=tiny",
        "data.image_size=16",
        "trainer.max_steps=2",
        "trainer.val_every=2",
        "score_test=false",
    )
    sizes = train(f"data={data}", f"data.root={real_data / folder}", *small).record()["splits"]
    assert sizes["test"]["images"] == test_images
    assert sizes["train"]["classes"] + sizes["val"]["classes"] == sizes["test"]["classes"]
