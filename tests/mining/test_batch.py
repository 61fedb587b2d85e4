import gc
import weakref

import pytest
import torch

from metriclab.errors import InputError
from metriclab.mining import Batch, CrossBatchMemory, SemiHardMiner
from tests.mining.reference import layouts, sample


def test_diagnostics():
    embeddings = torch.tensor([[2.0, 0, 0], [0, 3.0, 0], [0, 0, 1.0]], requires_grad=True)
    for _ in layouts():
        found = Batch(embeddings, torch.tensor([7, 7, 9])).diagnostics()
        assert not any(value.requires_grad for value in found.values())
        assert {name: value.item() for name, value in found.items()} == pytest.approx(
            {
                "usable_anchors": 2 / 3,
                "hard_triplets": 0,
                "positive_distance": 2**0.5,
                "negative_distance": 2**0.5,
                "effective_rank": 3,
            }
        )


def test_hard_triplets_are_those_in_the_wrong_order():
    angles = torch.tensor([0.0, 0.5, 0.1, 2.0])  # the third is nearer to both of the first two
    embeddings = torch.stack([angles.cos(), angles.sin()], 1)
    for _ in layouts():
        assert Batch(embeddings, torch.tensor([0, 0, 1, 2])).diagnostics()["hard_triplets"] == 2 / 4


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [0, 0, 0, 0]])
def test_diagnostics_of_a_useless_collapsed_batch(labels):
    found = Batch(torch.ones(4, 512), torch.tensor(labels)).diagnostics()
    assert found["usable_anchors"] == found["positive_distance"] == found["negative_distance"] == 0
    assert found["effective_rank"] == pytest.approx(1, abs=1e-3)


def test_labels_are_compared_as_integers():
    embeddings, labels = sample(0)
    for _ in layouts():
        small, large = Batch(embeddings, labels), Batch(embeddings, -(2**60) + labels)
        assert small.as_matrix(small.positives).equal(large.as_matrix(large.positives))


def test_the_matrix_is_float32_under_autocast():
    embeddings, labels = sample(0)
    with torch.autocast("cpu", torch.bfloat16):
        similarity = Batch(embeddings.float(), labels).similarity
    assert similarity.equal(Batch(embeddings.float(), labels).similarity)


def test_first_use_under_no_grad_keeps_the_gradient():
    embeddings, labels = sample(0)
    for _ in layouts():
        batch = Batch(embeddings.requires_grad_(), labels)
        with torch.no_grad():
            batch.diagnostics()
            drawn = batch.negatives.draw(1)
        assert all(pairs.distance.requires_grad for pairs in (batch.positives, batch.negatives, drawn))


def test_the_matrix_is_freed_without_the_garbage_collector():
    batch = Batch(*sample(0))
    SemiHardMiner()(batch).triplets()
    matrix = weakref.ref(batch.similarity)
    gc.disable()
    try:
        del batch
        assert matrix() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("embeddings", "labels"),
    [
        (torch.ones(3), torch.arange(3)),
        (torch.ones(3, 2), torch.arange(4)),
        (torch.ones(3, 2), torch.arange(3)[:, None]),
        (torch.ones(0, 2), torch.arange(0)),
        (torch.ones(3, 2), torch.ones(3)),
    ],
)
def test_malformed_batches_are_refused(embeddings, labels):
    with pytest.raises(InputError):
        Batch(embeddings, labels)


@pytest.mark.parametrize("size", [3, 10])
def test_the_memory_holds_the_latest_embeddings_and_no_older_copy_of_an_anchor(size):
    torch.manual_seed(0)
    memory, earlier = CrossBatchMemory(size, 6), []
    for _ in range(6):
        embeddings, rows = torch.randn(4, 6), torch.randperm(8)[:4]
        batch = memory(embeddings, rows % 2, rows)
        pairs = batch.as_matrix(batch.positives) - batch.as_matrix(batch.negatives)
        assert pairs.shape == (4, 4 + len(earlier[-size:]))
        for a, (unit, row) in enumerate(zip(batch.unit, rows.tolist(), strict=True)):
            wanted = sorted(
                (float(unit @ old), -1 if (row - other) % 2 else int(row != other))
                for old, other in earlier[-size:]
            )
            found = sorted(zip(batch.similarity[a, 4:].tolist(), pairs[a, 4:].tolist(), strict=True))
            torch.testing.assert_close(torch.tensor(found), torch.tensor(wanted))
        earlier += zip(batch.unit, rows.tolist(), strict=True)


def test_the_memory_resumes_from_its_state_dict(tmp_path):
    def step(memory, seed):
        embeddings, labels = sample(seed)
        batch = memory(embeddings.float(), labels, torch.arange(13) + 5 * seed)
        return torch.stack([batch.similarity, batch.as_matrix(batch.positives)])

    original, resumed = CrossBatchMemory(30, 4), CrossBatchMemory(30, 4)
    step(original, 0)
    torch.save(original.state_dict(), tmp_path / "memory.pt")
    resumed.load_state_dict(torch.load(tmp_path / "memory.pt", weights_only=True))
    for seed in range(1, 5):
        assert step(original, seed).equal(step(resumed, seed))
