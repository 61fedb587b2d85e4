"""Scores the held-out parts, and writes a run's results."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from metriclab.data.splits import Splits
from metriclab.evaluation import Evaluator
from metriclab.models.embedder import Embedder, Head
from metriclab.reports.pictures import keep_pictures
from metriclab.runs.folder import RunFolder, write_embeddings
from metriclab.runs.lineage import Lineage
from metriclab.runs.model import save_model
from metriclab.training.ranks import Rank
from metriclab.training.supervisor import Best, Scores


@dataclass(frozen=True)
class Scorer:
    splits: Splits
    evaluator: Evaluator
    rank: Rank
    untrained: dict[str, Tensor]  # what the backbone, as it came, gives for each part to be scored

    def validation(self, embeddings: Tensor) -> Scores:
        val = self.splits.val
        assert val is not None
        return self.rank.first_does(
            lambda: self.evaluator.retrieval(embeddings, val.labels, groups=val.groups)
        )

    @torch.no_grad()
    def validation_of(self, head: Head) -> Scores | None:
        """The scores of `head` on the untrained backbone, if there is a validation part."""
        if "val" not in self.untrained:
            return None
        return self.validation(head(self.untrained["val"].to(self.rank.device)))

    def test(self, embeddings: dict[str, Tensor]) -> Scores | None:
        test, gallery = self.splits.test, self.splits.gallery
        if test is None or "test" not in embeddings:
            return None
        searched: dict[str, Any] = {}
        if gallery is not None:
            searched = {
                "gallery": embeddings["gallery"],
                "gallery_labels": gallery.labels,
                "gallery_groups": gallery.groups,
            }
        return self.evaluator(embeddings["test"], test.labels, groups=test.groups, **searched)

    def finish(
        self,
        folder: RunFolder,
        best: Best,
        model: Embedder,
        embeddings: dict[str, Tensor] | None,
        trained_on: Lineage,
        baseline_is: str,
    ) -> None:
        """Score test, once, and write the results. Without `embeddings`, `model` is the baseline."""
        baseline = {part: Head(model.head.width, None)(features) for part, features in self.untrained.items()}
        baseline_scores = self.test(baseline)
        metrics = {
            "step": best.step,
            "val": best.scores,
            "test": baseline_scores if embeddings is None else self.test(embeddings),
            "baseline": baseline_scores,
            "baseline_is": baseline_is,
            "kept": "baseline" if embeddings is None else "trained",
            "test_classes_seen": self.splits.test_classes_seen,
        }
        save_model(model, folder.path, trained_on)
        parts = self.splits.parts
        arrays = {part: values.cpu().numpy() for part, values in (embeddings or baseline).items()}
        for part, values in arrays.items():
            write_embeddings(folder.embeddings_file(part), values, parts[part])
        if model.encoder and arrays:
            shown = "test" if "test" in arrays else "val"
            gallery = (parts["gallery"], arrays["gallery"]) if "gallery" in arrays else (None, None)
            keep_pictures(folder, parts[shown], arrays[shown], *gallery)
        folder.finish(metrics)  # last, since it marks the run as finished
