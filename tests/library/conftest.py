import pytest

from tests.training.conftest import job

__all__ = ["job"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a default Trainer writes its logs here
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
