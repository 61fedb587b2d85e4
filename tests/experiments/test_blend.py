import pytest
import torch
from safetensors.torch import load_file

from metriclab.evaluation import Evaluator

WEIGHT = "encoder.network.body.0.0.weight"


def stored(run):
    return load_file(run.path / "model.safetensors")[WEIGHT]


def test_without_validation_the_last_step_goes_part_of_the_way_back(train, few_glyphs):
    settings = (*few_glyphs, "data.val_fraction=0")
    extras = "backbone.blend=0.25", "backbone.blend=0", "trainer.max_steps=0"
    blended, last, start = (stored(train(*settings, extra)) for extra in extras)
    assert not torch.equal(last, start)
    torch.testing.assert_close(blended, 0.75 * last + 0.25 * start)


@pytest.mark.parametrize("change", [0.01, -0.01])
def test_validation_keeps_or_undoes_the_blend(change, train, few_glyphs, monkeypatch):
    scores = iter([0.1, 0.1, 0.3, 0.3 + change])  # of the start, the baseline, the last step and the blend
    monkeypatch.setattr(Evaluator, "retrieval", lambda *_, **__: {"map@r": next(scores)})
    run = train(*few_glyphs, "backbone.blend=0.25", "trainer.val_every=6", "trainer.keep_checkpoint=true")
    last = torch.load(run.checkpoint)["state_dict"][f"model.{WEIGHT}"]
    assert torch.equal(stored(run), last) == (change < 0)
    assert (run.metrics()["step"], run.metrics()["val"]["map@r"]) == (6, 0.3 + max(change, 0))
