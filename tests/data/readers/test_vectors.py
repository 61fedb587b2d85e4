import numpy as np
import pytest

from metriclab.data.readers.vectors import read_vectors
from metriclab.errors import InputError


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "v.npz", **{"embeddings": np.eye(3), "labels": [0, 0, 1]} | arrays)
        return tmp_path / "v.npz"

    return save


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (2**60 + np.array([0, 1, 0]), [str(2**60), str(2**60 + 1), str(2**60)]),
        ([0.0, -0.0, 2.0**24 + 1], ["0.0", "0.0", "16777217.0"]),
        (["007", "7", "NA"], ["007", "7", "NA"]),
        (["ö".encode(), b"b", b"b"], ["ö", "b", "b"]),
        ([[1], [2], [1]], ["1", "2", "1"]),
    ],
)
def test_labels_of_any_type_stay_distinct(npz, labels, expected):
    assert read_vectors(npz(labels=labels)).labels.tolist() == expected


def test_precision_is_kept_on_request(npz):
    path = npz(embeddings=np.eye(3) + 1e9)
    assert read_vectors(path).vectors.dtype == np.float32
    np.testing.assert_array_equal(read_vectors(path, keep_float64=True).vectors, np.eye(3) + 1e9)


def test_optional_arrays(npz):
    samples = read_vectors(
        npz(paths=["a", "b", "c"], groups=["", "", "g"], splits=["Train", "valid", "test"])
    )
    assert (samples.paths.tolist(), samples.splits.tolist()) == (["a", "b", "c"], ["train", "val", "test"])
    assert samples.groups.tolist() == ["", "", "g"]


def test_a_photo_that_was_embedded_with_no_label_needs_no_split(npz):
    samples = read_vectors(npz(labels=["", "a", "b"], splits=["", "train", "test"], model="0123"))
    assert samples.splits.tolist() == ["train", "test"] and "1 row(s)" in samples.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": [[1, 0], [0, 1], [np.nan, 1]]}, "NaN or infinity in row 2"),
        ({"embeddings": [[1, 0], [-np.inf, 1], [0, 1]]}, "NaN or infinity in row 1"),
        ({"embeddings": np.ones(3)}, "N×D"),
        ({"embeddings": np.ones((0, 3))}, "N×D"),
        ({"labels": [0, 1]}, "each of 3"),
        ({"labels": [0, np.nan, 1]}, "row 1"),
        ({"splits": ["train", "tset", "test"]}, "row 1: Unknown split 'tset'"),
    ],
)
def test_wrong_arrays_are_refused(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        read_vectors(npz(**arrays))
