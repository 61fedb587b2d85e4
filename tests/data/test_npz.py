import pickle

import numpy as np
import pytest

from metriclab.data.npz import read_npz, write_npz
from metriclab.errors import InputError


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_npz_never_loads_a_pickle(tmp_path, write):
    trap = Touch(tmp_path / "ran")
    np.savez(tmp_path / "v.npz", labels=np.array([trap]), fine=np.arange(2))
    with pytest.raises(InputError, match="pickled"):
        read_npz(tmp_path / "v.npz", ["labels"])
    with pytest.raises(InputError, match=r"not an \.npz"):
        read_npz(write("p.npz", pickle.dumps(trap)), ["labels"])
    assert list(read_npz(tmp_path / "v.npz", ["fine"], ["absent"])) == ["fine"]
    assert not trap.path.exists()


def test_a_wrong_npz_is_named(tmp_path, write):
    np.savez_compressed(tmp_path / "v.npz", x=np.arange(1000))
    with pytest.raises(InputError, match=r"no array 'y' \(it holds x\)"):
        read_npz(tmp_path / "v.npz", ["y"])
    whole = (tmp_path / "v.npz").read_bytes()
    for damaged in (whole[:500], whole[:200] + bytes(50) + whole[250:], b""):
        with pytest.raises(InputError, match="damaged"):
            read_npz(write("d.npz", damaged), ["x"])


def test_text_is_never_written_as_a_pickle(tmp_path):
    write_npz(tmp_path / "v.npz", np.eye(2), labels=np.array(["a", "007"], object), groups=None)
    arrays = read_npz(tmp_path / "v.npz", ["embeddings"], ["labels", "groups"])
    assert (list(arrays), arrays["labels"].tolist()) == (["embeddings", "labels"], ["a", "007"])
