"""The data sets and samplers that `MetricDataModule` takes."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

import metriclab
from metriclab import MetricDataModule, MetricModule
from metriclab.errors import InputError
from metriclab.losses import ProxyAnchorLoss
from tests.library.parts import Record, assert_same, data_of, fitted, module_of, points, trainer_of

INPUTS, LABELS = points().tensors
SAME_ROWS = {
    "text": [(row, f"class {label:02}") for row, label in points()],
    "numbers with gaps": TensorDataset(INPUTS, 1000 * LABELS - 5000),
    "floats in a column": TensorDataset(INPUTS, LABELS.float()[:, None]),
    "arrays": list(zip(INPUTS.numpy(), LABELS.numpy(), strict=True)),
    "subsets": Subset(
        Subset(TensorDataset(INPUTS.flip(0), LABELS.flip(0)), torch.arange(96)), range(95, -1, -1)
    ),
    "joined": ConcatDataset([Subset(points(), range(50)), Subset(points(), range(50, 96))]),
}


@pytest.mark.parametrize("kind", SAME_ROWS)
def test_the_same_rows_train_and_score_alike(kind):
    module = fitted(module_of(loss="ProxyAnchorLoss"), data_of(train=SAME_ROWS[kind], val=SAME_ROWS[kind]))
    usual = fitted(module_of(loss="ProxyAnchorLoss"), data_of(val=points()))
    assert_same(module, usual)
    assert module.scores == usual.scores


def test_held_out_classes_keep_their_training_numbers():
    data = data_of(train=SAME_ROWS["text"], val=[(INPUTS[0], name) for name in ("class 07", "a", "class 02")])
    assert next(iter(data.val_dataloader()))[1].tolist() == [7, 12, 2]
    assert data.classes[7] == "class 07"


def test_an_image_folder_is_not_read_for_its_labels(tmp_path):
    for row in range(24):
        (folder := tmp_path / "photos" / str(row % 6)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (40 * (row % 6), 5 * row, 9)).save(folder / f"{row}.png")
    opened = []
    photos = datasets.ImageFolder(
        "photos",
        transforms.Compose([transforms.RandomCrop(4), transforms.ToTensor()]),
        target_transform=lambda label: label // 2,
        loader=lambda path: opened.append(path) or Image.open(path),
    )
    data = MetricDataModule(Subset(photos, range(16)), photos, batch_size=8)
    assert (data.classes.tolist(), opened) == ([0, 1], [])
    module = MetricModule(nn.Sequential(nn.Flatten(), nn.Linear(48, 4)), ProxyAnchorLoss(2, 4))
    assert fitted(module, data).scores["queries"] == 24


def test_batches_are_balanced():
    fitted(module_of(), data_of(per_class=2), record := Record())
    assert all(list(Counter(labels.tolist()).values()) == [2] * 8 for labels in record.labels)
    assert all(LABELS[rows].equal(labels) for rows, labels in zip(record.rows, record.labels, strict=True))


def test_rows_of_a_group_never_match_even_in_a_subset():
    doubled, module = TensorDataset(INPUTS.repeat(2, 1), LABELS.repeat(2)), module_of()
    doubled.groups, rows = [*range(96)] * 2, [*range(40), *range(96, 136)]
    inputs, labels = doubled[rows]
    expected = metriclab.evaluate(module(inputs), labels, groups=np.array(rows) % 96)["recall@1"]
    assert expected < 0.9
    for source in data_of(test=Subset(doubled, rows)), DataLoader(Subset(doubled, rows), 7):
        assert trainer_of().test(module, source)[0]["test/recall@1"] == pytest.approx(expected)
    with pytest.raises(InputError, match="Leave out shuffle"):
        trainer_of().test(module, DataLoader(doubled, 7, shuffle=True))


def test_cameras_and_junk_count_in_validation_and_test():
    inputs, labels = INPUTS.repeat(2, 1), LABELS.repeat(2) - 1
    doubled, module = TensorDataset(inputs, labels), module_of()
    doubled.cameras = [row % 3 for row in range(96)] * 2
    expected = metriclab.evaluate(module(inputs), labels, cameras=doubled.cameras)
    assert expected["recall@1"] < 0.9 and expected["skipped"]
    for source in data_of(val=doubled, test=doubled), DataLoader(doubled, 7):
        assert trainer_of().validate(module, source)[0]["val/map@r"] == pytest.approx(expected["map@r"])
        assert trainer_of().test(module, source)[0]["test/map"] == pytest.approx(expected["map"])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (DataLoader(points()), "map-style data set"),
        (TensorDataset(INPUTS, LABELS, LABELS), "gives 3 values"),
        ([{"image": INPUTS[0], "label": 0}], "gives a dict"),
        (TensorDataset(INPUTS, nn.functional.one_hot(LABELS)), "Each row needs one label"),
        (TensorDataset(INPUTS, LABELS / LABELS), "Row 0 of the data set has the label nan"),
        ([(INPUTS[0], "a"), (INPUTS[0], None)], "Row 1 of the data set has the label None"),
        ([(Image.new("L", (2, 2)), row % 4) for row in range(16)], "Give it a transform"),
    ],
)
def test_a_wrong_data_set_is_named(train, message):
    with pytest.raises(InputError, match=message):
        fitted(module_of(), data_of(train=train))


class Growing:
    """Batch t has t + 2 rows, and row 95 is only looked at."""

    lag = 1

    def __init__(self, labels, batch_size, per_class, seed):
        Growing.seen = []

    def connect(self, embed, loss):
        assert embed(np.arange(3)).shape == (3, 8)
        return loss

    def __call__(self, step):
        assert len(self.seen) == 2 * step  # every earlier batch has been observed
        return [range(step + 2), [95] * (step + 2)]

    def observe(self, rows, embeddings):
        assert len(rows) == len(embeddings) and not embeddings.requires_grad
        self.seen.append(rows.tolist())


@pytest.mark.parametrize("workers", [0, 3])
def test_a_custom_sampler(workers):
    fitted(
        module_of(), data_of(sampler=Growing, val=None, num_workers=workers), record := Record(), max_steps=3
    )
    assert [rows.tolist() for rows in record.rows] == Growing.seen[1::2] == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]
    assert Growing.seen[::2] == [[95] * 2, [95] * 3, [95] * 4]


@pytest.mark.parametrize("rows", [[-1, 0], [0, 96], [0.5, 1], [], None])
def test_a_samplers_wrong_rows_are_named(rows):
    with pytest.raises(InputError, match="row numbers from 0 to 95"):
        fitted(module_of(), data_of(sampler=lambda *settings: lambda step: rows))


def test_a_script_that_looks_at_a_batch_ends(job):
    script = """from tests.library.parts import data_of
data = data_of(num_workers=2)
passes = iter(data.train_dataloader()), iter(data.val_dataloader())
print(*(len(next(batches)[1]) for batches in passes))"""
    process = job().python("-c", script, environment={"PYTHONPATH": metriclab.__path__[0] + "/.."})
    assert process.wait() == 0 and "16 16" in process.output
