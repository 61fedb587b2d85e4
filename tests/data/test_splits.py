from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.vectors import read_vectors
from metriclab.data.samples import Samples
from metriclab.data.splits import split_samples
from metriclab.errors import InputError
from metriclab.runs.migrations import Format1HoldOut


def samples_of(sizes, **columns):
    labels = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    columns = {name: np.asarray(values).astype(str) for name, values in columns.items()}
    return Samples(np.arange(len(labels)).astype(str), labels, Path("photos"), **columns)


def parts(splits, column="labels"):
    return [set(getattr(part, column)) for part in (splits.train, splits.val, splits.test)]


def disjoint(sets):
    return sum(map(len, sets)) == len(set().union(*sets))


def test_classes_are_disjoint_and_lone_images_train():
    splits = split_samples(samples_of([1] * 30 + [5] * 50))
    assert [len(classes) for classes in parts(splits)] == [30 + 35, 7, 8]
    assert disjoint(parts(splits))
    assert sum(map(len, parts(splits, "paths"))) == 280
    assert not splits.test_classes_seen


@pytest.mark.parametrize(("sizes", "column"), [([3] * 123, "labels"), ([50] * 3, "paths")])
def test_folds_partition_training_and_leave_the_test_alone(sizes, column):
    samples = samples_of(sizes)
    folds = [parts(split_samples(samples, fold=fold), column) for fold in range(5)]
    everything = split_samples(samples, val_fraction=0)
    assert everything.val is None
    assert disjoint([val for _, val, _ in folds])
    assert set().union(*(val for _, val, _ in folds)) == set(getattr(everything.train, column))
    assert all(test == set(getattr(everything.test, column)) for _, _, test in folds)
    with pytest.raises(InputError, match="no fold 5"):
        split_samples(samples, fold=5)


def test_few_classes_are_split_by_image_with_groups_and_duplicates_together():
    rows = np.arange(180)
    digests = np.where(rows % 6 == 3, rows - 1, rows)  # each joins two groups of three
    for seed in range(5):
        splits = split_samples(samples_of([60] * 3, groups=rows // 3, digests=digests), seed=seed)
        assert disjoint(parts(splits, "groups"))
        assert disjoint(parts(splits, "digests"))
        assert parts(splits) == [{"0", "1", "2"}] * 3
    assert splits.test_classes_seen
    assert "split by image" in splits.notes[0]


def test_equal_vectors_stay_together():
    samples = replace(samples_of([20] * 2), vectors=(np.arange(40, dtype=np.float32) // 2)[:, None])
    splits = split_samples(samples)
    assert disjoint([set(part.vectors[:, 0]) for part in (splits.train, splits.val, splits.test)])


def test_a_class_of_one_group_is_not_held_out():
    groups = np.concatenate([np.arange(80) // 2, 100 + np.arange(20)])
    splits = split_samples(samples_of([2] * 50, groups=groups))
    assert all(int(label) >= 40 for label in [*splits.val.labels, *splits.test.labels])


def test_blank_groups_give_the_fingerprints_that_stored_runs_hold(write, tmp_path):
    rows = [(str(row), str(row % 3), "" if row % 4 else f"g{row // 24}-{row % 3}") for row in range(90)]
    csv = write("t.csv", "path,label,group\n\n" + "\n".join(map(",".join, rows)))
    _, labels, groups = zip(*rows, strict=True)
    np.savez(tmp_path / "v.npz", embeddings=np.eye(90), labels=labels, groups=groups)
    assert split_samples(read_csv(csv), rule=Format1HoldOut).fingerprint() == "edd75ce56e67c1f3"
    assert (
        split_samples(read_vectors(tmp_path / "v.npz"), rule=Format1HoldOut).fingerprint()
        == "4d6abaff34590d80"
    )


def test_an_own_split_is_honoured_and_validation_comes_from_training():
    splits = split_samples(samples_of([4] * 30, splits=["train"] * 80 + ["query", "gallery"] * 20))
    assert [len(part) for part in (splits.train, splits.val, splits.test, splits.gallery)] == [64, 16, 20, 20]
    assert disjoint(parts(splits))
    assert not splits.test_classes_seen


def test_an_own_test_of_known_classes_is_said_and_keeps_them_all_in_training():
    splits = split_samples(samples_of([12] * 20, splits=(["train"] * 10 + ["test"] * 2) * 20))
    assert [len(classes) for classes in parts(splits)] == [20, 20, 20]
    assert splits.test_classes_seen
    assert "20 of the 20 test classes are seen in training." in splits.notes


def test_a_fraction_of_0_gives_even_an_own_part_to_training():
    samples = samples_of([4] * 9, splits=["train"] * 20 + ["val"] * 8 + ["test"] * 8)
    assert [len(paths) for paths in parts(split_samples(samples), "paths")] == [20, 8, 8]
    assert len(split_samples(samples, val_fraction=0).train) == 28
    final = split_samples(samples, val_fraction=0, test_fraction=0)
    assert (len(final.train), final.val, final.test) == (36, None, None)
    assert "everything" in final.notes[-1]


def test_an_own_split_may_have_no_test():
    splits = split_samples(samples_of([4] * 5, splits=["train"] * 12 + ["val"] * 8))
    assert (len(splits.train), len(splits.val), splits.test) == (12, 8, None)


def test_a_folder_too_small_for_validation_goes_without():
    splits = split_samples(samples_of([5] * 3))
    assert (len(splits.train), splits.val, len(splits.test)) == (9, None, 6)
    assert "No validation" in splits.notes[-1]


def test_one_test_image_a_class_searches_the_training_images():
    splits = split_samples(samples_of([9] * 3, splits=(["train"] * 8 + ["test"]) * 3))
    assert len(splits.test) == 3 and splits.test_classes_seen
    assert splits.gallery.paths.tolist() == splits.train.paths.tolist()


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (samples_of([30]), {}, "at least 2 classes"),
        (samples_of([1] * 50), {"val_fraction": 0}, "test part cannot be scored"),
        (samples_of([9] * 3, splits=(["train"] * 8 + ["val"]) * 3), {}, "no image has a match"),
        (samples_of([9] * 3, splits=["train"] * 18 + ["test"] * 9), {}, "one class"),
        (samples_of([9] * 3, splits=["test"] * 27), {}, "no train part"),
        (samples_of([9] * 3, splits=["train"] * 18 + ["query"] * 9), {}, "no gallery"),
        (samples_of([9] * 3, splits=["train"] * 18 + ["gallery"] * 9), {}, "no queries"),
        (
            samples_of([9] * 4, splits=["train"] * 18 + ["query"] * 9 + ["gallery"] * 9),
            {},
            "No query's label",
        ),
        (samples_of([9] * 30), {"val_fraction": 1}, "val_fraction must be"),
        (samples_of([9] * 30), {"val_fraction": 0, "fold": 1}, "fold=1 needs"),
    ],
)
def test_an_impossible_split_says_why(samples, options, message):
    with pytest.raises(InputError, match=message):
        split_samples(samples, **options)


def test_the_fingerprint_follows_contents_and_membership_but_not_place():
    samples = samples_of([4] * 20, digests=np.arange(80))
    original = split_samples(samples).fingerprint()
    assert split_samples(replace(samples, root=Path("elsewhere"))).fingerprint() == original
    others = [
        split_samples(samples, seed=1),
        split_samples(samples, fold=1),
        split_samples(replace(samples, digests=np.where(samples.digests == "7", "x", samples.digests))),
        split_samples(replace(samples, labels=np.strings.add("a", samples.labels))),
        split_samples(replace(samples, boxes=np.ones((80, 4)))),
    ]
    assert len({original, *(splits.fingerprint() for splits in others)}) == 6
