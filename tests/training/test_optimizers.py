import pytest
from torch import nn

from metriclab.training.optimizers import SGD, AdamW


@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_backbone_head_and_loss_have_their_own_rates(kind):
    backbone, head, loss = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    head.bias.requires_grad_(False)
    optimizer = kind(lr=1, head_lr=2, loss_lr=3, weight_decay=0.5).create(
        nn.Sequential(backbone, head), head, loss
    )
    found = {
        weight: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    assert found == {
        backbone.weight: (1, 0.5),
        backbone.bias: (1, 0),
        head.weight: (2, 0.5),
        loss.weight: (3, 0),
        loss.bias: (3, 0),
    }


def test_warm_up_then_cosine():
    shares = [AdamW(warmup=0.2).share_of_peak(step, 10) for step in range(10)]
    assert shares[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert shares[6] == pytest.approx(0.5)
    assert 0 < shares[-1] < 0.05
    assert AdamW(warmup=0, schedule="constant").share_of_peak(9, 10) == 1


def test_the_given_rate_reaches_the_head_when_it_alone_trains():
    assert AdamW(lr=0.3).settled(None, from_scratch=False).head_lr == 0.3
