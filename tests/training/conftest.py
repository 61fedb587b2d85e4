import pytest

from tests.training.jobs import Job


@pytest.fixture
def job(tmp_path):
    """Makes jobs, and ends whatever is left of them after the test."""
    jobs = []

    def make():
        jobs.append(Job(tmp_path / f"job{len(jobs)}.log"))
        return jobs[-1]

    yield make
    for made in jobs:
        made.end()
