"""The public check that any loss, built in or not, should pass."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from metriclab.losses.adapters import as_loss
from metriclab.losses.base import Loss
from metriclab.mining import Batch, HardMiner, Miner, SemiHardMiner
from metriclab.mining.check import checking, edge_case_batches, expect, with_memory


def check_loss(loss: nn.Module, embedding_dim: int = 8, num_classes: int = 4) -> None:
    """Test a loss on ordinary and degenerate batches, before you train with it.

    The batches include duplicates, no positives, no negatives, 16-bit embeddings and a memory. The value and
    the gradients must be finite, a step against the gradient must lower the value, autocast must change
    nothing, and a NaN in the embeddings must show in the value. The check works on a copy, on the CPU.

    Args:
        loss: A `Loss`, or anything that `as_loss` takes.
        embedding_dim: The width of the embeddings to try. A loss with `proxies` is tried at their size
            instead. Defaults to 8.
        num_classes: The labels are below this number, or below the number of `proxies`. Defaults to 4.

    Raises:
        InputError: If the loss fails. The message names the case and the cause.

    Examples:
        >>> from metriclab.losses import SupConLoss, check_loss
        >>> check_loss(SupConLoss())
    """
    original = as_loss(deepcopy(loss)).cpu()
    if original.proxies is not None:
        num_classes, embedding_dim = original.proxies.shape
    cases = edge_case_batches(embedding_dim, num_classes)
    embeddings, labels = cases["an ordinary batch"]
    if original.proxies is not None:
        proxies = original.proxies.detach()[labels]
        cases |= {
            "embeddings equal to their proxies": (proxies, labels),
            "their opposites": (-proxies, labels),
        }

    def run(case: str, rows: Tensor, classes: Tensor, miner: Miner | None = None) -> tuple[Tensor, Tensor]:
        with checking(loss, case):
            rows = rows.clone().requires_grad_()
            return _step(deepcopy(original), rows, Batch(rows, classes), miner)

    miners: list[Miner | None] = [None, HardMiner(), SemiHardMiner()] if original.takes_miner else [None]
    for case, (rows, classes) in cases.items():
        for miner in miners:
            run(case if miner is None else f"{case}, with {miner}", rows, classes, miner)
    with checking(loss, "a batch with a memory"):
        rows = embeddings.clone().requires_grad_()
        _step(deepcopy(original), rows, with_memory(rows, labels), None)

    value, gradient = run("an ordinary batch", embeddings, labels)
    downhill = -gradient / gradient.norm().clamp(min=1e-12)
    # A long step may cross a kink, and a short one may drown in rounding.
    lower = min(
        run("a step downhill", embeddings + size * downhill, labels)[0] for size in (1e-2, 1e-3, 1e-4)
    )
    with checking(loss, "an ordinary batch"):
        expect(gradient.any(), "its gradient is zero.")
        expect(lower < value, "a step against its gradient does not lower it.")
    with checking(loss, "an ordinary batch under autocast"), torch.autocast("cpu", torch.bfloat16):
        expect(deepcopy(original)(embeddings, labels).allclose(value), "its value changed.")
    with checking(loss, "embeddings that are NaN"):
        expect(not deepcopy(original)(embeddings * torch.nan, labels).isfinite(), "it hides them.")


def _step(loss: Loss, embeddings: Tensor, batch: Batch, miner: Miner | None) -> tuple[Tensor, Tensor]:
    """The value and the embeddings' gradient, after checking that both are finite."""
    score = loss.score(batch, miner)
    for name, value in {"value": score.total, **score.parts}.items():
        expect(value.ndim == 0 and value.isfinite(), f"its {name} is not one finite number.")
    expect(score.total.requires_grad, "it does not back-propagate. Even a zero must.")
    gradients = torch.autograd.grad(
        score.total, [embeddings, *(p for p in loss.parameters() if p.requires_grad)], materialize_grads=True
    )
    expect(all(gradient.isfinite().all() for gradient in gradients), "a gradient is not finite.")
    expect(all(p.dtype == torch.float32 for p in loss.parameters()), "its parameters are not float32.")
    return score.total.detach(), gradients[0]
