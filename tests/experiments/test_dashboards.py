import json

import pytest
import wandb
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(run):
    """An offline run's records, from a LevelDB log: 32 kB blocks of chunks with 7-byte headers."""
    (path,) = run.path.glob("wandb/offline-*/*.wandb")
    data, position, pieces, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_config_curves_scores_pictures_and_model(train, few_glyphs, monkeypatch, tmp_path):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    runs = [
        train(
            *few_glyphs, "logger=wandb", "logger.log_model=true", "logger.log_pictures=true", f"seed={seed}"
        )
        for seed in (0, 1)
    ]
    for seed, run in enumerate(runs):
        records = wandb_records(run)
        start = next(record.run for record in records if record.HasField("run"))
        assert start.run_id == run.record()["id"]
        assert values(start.config.update)["seed"] == seed
        history = [values(record.history.item) for record in records if record.HasField("history")]
        assert [row["train/loss"] for row in history if "train/loss" in row] == [
            row["train/loss"] for row in run.curves()[1:]
        ]
        assert any(name.startswith("retrieval") for name in history[-1])
        summary = values(item for record in records for item in record.summary.update)
        assert summary["test/map@r"] == run.metrics()["test"]["map@r"]
        (model,) = (record.artifact for record in records if record.artifact.type == "model")
        assert {entry.path for entry in model.manifest.contents} == {"model.json", "model.safetensors"}


def test_wandb_gets_no_photo_unasked_and_leaves_the_users_own_run_alone(
    train, few_glyphs, monkeypatch, tmp_path
):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    with wandb.init(dir=tmp_path, mode="offline") as own:
        run = train(*few_glyphs, "logger=wandb", "logger.tags=[a,b]", "+logger.settings.host=nobody")
        assert wandb.run is own and "train/loss" not in own.summary
    start = next(record.run for record in wandb_records(run) if record.HasField("run"))
    assert (start.project, list(start.tags), start.host) == ("theirs", ["a", "b"], "nobody")
    assert not list(run.path.glob("wandb/**/media"))


def test_wandb_is_offline_with_a_hint_when_nobody_is_logged_in(train, vectors, monkeypatch, tmp_path, capsys):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    wandb.teardown()
    try:
        run = train(*vectors, "logger=wandb", "trainer.max_steps=2")
    finally:
        wandb.teardown()
    assert wandb_records(run)
    assert sum("wandb" in line for line in capsys.readouterr().err.splitlines()) == 1


def test_tensorboard_gets_the_curves(train, vectors):
    run = train(*vectors, "logger=tensorboard", "trainer.max_steps=20")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    expected = {row["step"]: row["train/loss"] for row in run.curves()[1:]}
    assert {event.step: event.value for event in events.Scalars("train/loss")} == pytest.approx(expected)
    assert events.Scalars("test/map@r")[0].value == pytest.approx(run.metrics()["test"]["map@r"])


@pytest.mark.parametrize("moment", ["__init__", "log_hyperparams", "log_metrics"])
def test_a_failing_dashboard_never_ends_a_run(moment, train, vectors, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoardLogger, moment, lambda *_, **__: 1 / 0)
    assert train(*vectors, "logger=tensorboard", "trainer.max_steps=20").finished
    assert capsys.readouterr().err.count("The dashboard failed") == 1
