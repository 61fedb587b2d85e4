"""The public check that any miner, built in or not, should pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from metriclab.errors import InputError
from metriclab.mining.adapters import as_miner
from metriclab.mining.batch import Batch
from metriclab.mining.memory import CrossBatchMemory
from metriclab.mining.selection import Miner, Selection


def edge_case_batches(dim: int, classes: int = 4) -> dict[str, tuple[Tensor, Tensor]]:
    """Embeddings and labels, by name: an ordinary batch, and those that break careless code."""
    rows = torch.randn(16, dim, generator=torch.Generator().manual_seed(0))
    rows = torch.nn.functional.normalize(rows + 0.5, dim=1)
    labels = torch.arange(16) % min(classes, 4)
    return {
        "an ordinary batch": (rows, labels),
        "anchors equal to their positives": (rows[labels], labels),
        "identical embeddings": (rows[:1].repeat(16, 1), labels),
        "opposite embeddings": (torch.cat([rows[:8], -rows[:8]]), labels),
        "an embedding of zeros": (torch.cat([rows[1:], 0 * rows[:1]]), labels),
        "a batch without positives": (rows[: len(labels.unique())], labels.unique()),
        "a batch without negatives": (rows[:4], labels[:4] * 0),
        "a batch of one": (rows[:1], labels[:1]),
        "float16 embeddings": (rows.half(), labels),
        "bfloat16 embeddings": (rows.bfloat16(), labels),
    }


def with_memory(embeddings: Tensor, labels: Tensor) -> Batch:
    """A batch that has a cross-batch memory of more images than it holds itself."""
    memory, rows = CrossBatchMemory(2 * len(labels)), torch.arange(len(labels))
    memory(embeddings.roll(1, 1), labels, rows)
    memory(embeddings.roll(2, 1), labels, rows + len(rows))
    return memory(embeddings, labels, rows)


@contextmanager
def checking(component: object, case: str) -> Iterator[None]:
    """Run one seeded case, and name the component and the case if it fails."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Exception as error:
            raise InputError(f"{type(component).__name__} fails on {case}: {error}") from error


def expect(condition: Tensor | bool, complaint: str) -> None:
    """Fail the current case with `complaint`, unless `condition` holds."""
    if not condition:
        raise AssertionError(complaint)


def check_miner(miner: Miner) -> None:
    """Test a miner on ordinary and degenerate batches, before you train with it.

    The batches include duplicates, no positives, no negatives, 16-bit embeddings and a memory. The miner must
    choose only true positives and negatives, count each triplet on both sides, leave the batch unchanged,
    choose something in an ordinary batch, and take all its randomness from torch's seed.

    Args:
        miner: A function of a `Batch`, or anything else that `as_miner` takes.

    Raises:
        InputError: If the miner fails. The message names the case and the cause.

    Examples:
        >>> from metriclab.mining import ChosenPairs, HardMiner, check_miner
        >>> check_miner(HardMiner())
        >>> check_miner(lambda batch: ChosenPairs(batch.negatives, batch.positives))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        metriclab.errors.InputError: ... it chose a pair twice, or one of the wrong kind.
    """
    miner, cases = as_miner(miner) or miner, edge_case_batches(dim=8)
    for case, (embeddings, labels) in cases.items():
        with checking(miner, case):
            _check_selection(miner, Batch(embeddings, labels))
    ordinary = cases["an ordinary batch"]
    with checking(miner, "a batch with a memory"):
        _check_selection(miner, with_memory(*ordinary))

    batch = Batch(*ordinary)
    with checking(miner, "an ordinary batch"):
        first = _answers(batch, miner(batch))
        expect(first.any(), "it chose nothing.")
    with checking(miner, "a second run with the same seed"):
        expect(_answers(batch, miner(batch)).equal(first), "it chose differently. Draw only from torch.")


def _answers(batch: Batch, selection: Selection) -> Tensor:
    return torch.stack([batch.as_matrix(side) for side in (*selection.pairs(), *selection.triplets(0.2))])


def _check_selection(miner: Miner, batch: Batch) -> None:
    def state() -> Tensor:
        return torch.stack(
            [batch.as_matrix(batch.positives), batch.as_matrix(batch.negatives), batch.similarity]
        )

    before = state()
    selection = miner(batch)
    chosen = torch.stack([batch.as_matrix(side) for side in selection.pairs()])
    expect(((chosen == 0) | (chosen == before[:2])).all(), "it chose a pair twice, or one of the wrong kind.")
    for margin in 0.2, math.inf:
        counts = torch.stack([batch.as_matrix(side) for side in selection.triplets(margin)])
        expect(
            ((counts == 0) | (counts * chosen > 0)).all(), "its triplets hold pairs that it did not choose."
        )
        expect(
            counts[0].sum(1).equal(counts[1].sum(1)), "its positives and negatives count different triplets."
        )
    expect(state().equal(before), "it changed the batch, which the loss also reads.")
