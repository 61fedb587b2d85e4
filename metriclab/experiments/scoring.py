"""Scores the held-out parts, and writes a run's results."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metriclab.console import say
from metriclab.data.samples import protocol_of
from metriclab.experiments.caching import Cached
from metriclab.experiments.components import build
from metriclab.models.batches import infer
from metriclab.models.embedder import Embedder, Head
from metriclab.reports.intervals import over_classes
from metriclab.reports.pictures import save_pictures
from metriclab.runs.folder import RunFolder, write_embeddings
from metriclab.runs.model import save_model
from metriclab.training.best import Best, Scores
from metriclab.training.evaluation_loop import on_arrays
from metriclab.training.health import require_healthy


class Scorer:
    """Make it before training: it takes the baseline's embeddings from the backbone as it is then."""

    def __init__(self, cached: Cached) -> None:
        self.cached, self.experiment, self.rank = cached, cached.experiment, cached.rank
        self.parts, self.evaluator = self.experiment.data.parts, self.experiment.settings.evaluator
        scored = ("val", "test", "gallery") if self.experiment.settings.run.score_test else ("val",)
        self.untrained = {part: cached.features(part) for part in scored if part in self.parts}
        self.inputs = {part: cached.inputs(part) for part in self.untrained}
        encoder = self.experiment.model.encoder
        width = encoder.width if encoder else self.experiment.example.shape[1]
        self.baseline = Embedder(encoder, Head(width, None))
        self.baseline_fits = bool(self.experiment.settings.head) and width == self.experiment.resolved.dim
        node = self.experiment.resolved.config.get("distance")
        self.distance = None if node in (None, {}) else build(node, "distance")

    def embed(self, part: str, step: int) -> Tensor:
        """What the model gives now."""
        rows, title = np.arange(len(self.parts[part])), f"Embedding {part} images"
        return require_healthy(self.rank.embed(self.cached.network, self.inputs[part], rows, title), step)

    def validation(self, embeddings: Tensor, own_distance: bool = True) -> Scores:
        options = self._options(own_distance) | protocol_of(self.parts["val"])
        return self.rank.on_rank_zero(lambda: self.evaluator.retrieval(embeddings, **options))

    def validation_of(self, head: nn.Module) -> Scores | None:
        """The scores of `head` on the untrained backbone, if there is a validation part."""
        if "val" not in self.untrained:
            return None
        embeddings = infer(head, self.untrained["val"].to(self.rank.device), torch.float32)
        return self.validation(embeddings, own_distance=head is not self.baseline.head)

    def test(self, embeddings: dict[str, Tensor], own_distance: bool = True) -> tuple[Scores | None, Any]:
        """The scores, and each query's own."""
        if "test" not in embeddings:
            return None, None
        options = self._options(own_distance) | protocol_of(self.parts["test"], self.parts.get("gallery"))
        return self.evaluator.detailed(embeddings["test"], gallery=embeddings.get("gallery"), **options)

    def keep(self, best: Best, start: dict[str, Tensor]) -> Best:
        """Put the model at `best`, and blend its backbone with `start` unless validation disagrees."""
        network, backbone = self.cached.network, self.experiment.settings.backbone
        network.load_state_dict(best.weights or start)
        if not (best.step and best.weights and backbone and backbone.blend and network.encoder):
            return best
        for name, weight in network.encoder.named_parameters("encoder"):
            weight.data.lerp_(start[name].to(weight), backbone.blend)
        if not best.scores:
            return best
        scores = self.validation(self.embed("val", best.step))
        pays = scores["map@r"] > best.scores["map@r"]
        verdict = "kept" if pays else "undone"
        say(f"The blend has validation MAP@R {100 * scores['map@r']:.1f}, and is {verdict}.")
        if not pays:
            network.load_state_dict(best.weights)
        return Best(best.step, scores, best.weights) if pays else best

    def finish(self, folder: RunFolder, best: Best) -> None:
        """Score test, once, and write the results. The model must be at `best`."""
        trained = None
        if best.weights is not None:
            known = {} if best.embeddings is None else {"val": best.embeddings}
            trained = {
                part: self.embed(part, best.step) for part in self.untrained if part not in known
            } | known
        self.rank.on_rank_zero(lambda: self._write(folder, best, trained))

    def _write(self, folder: RunFolder, best: Best, trained: dict[str, Tensor] | None) -> None:
        experiment = self.experiment
        baseline = {part: self.baseline.head(features) for part, features in self.untrained.items()}
        baseline_scores, before = self.test(baseline, own_distance=False)
        scores, after = (baseline_scores, before) if trained is None else self.test(trained)
        metrics = {
            "step": best.step,
            "val": best.scores,
            "test": scores,
            "baseline": baseline_scores,
            "ci95": scores and over_classes(after, before),
            "baseline_is": "inherited" if experiment.settings.run.init_from else "untrained",
            "kept": "baseline" if trained is None else "trained",
            "test_classes_seen": experiment.data.splits.test_classes_seen,
        }
        model = self.baseline if trained is None else experiment.model
        example = None if experiment.is_built_in else experiment.example
        save_model(model, folder.path, experiment.data.lineage, example)
        arrays = {part: values.cpu().numpy() for part, values in (trained or baseline).items()}
        for part, values in arrays.items():
            write_embeddings(folder.embeddings_file(part), values, self.parts[part])
        if experiment.data.source.image_size and arrays:
            shown = "test" if "test" in arrays else "val"
            gallery = (self.parts["gallery"], arrays["gallery"]) if "gallery" in arrays else (None, None)
            save_pictures(folder, self.parts[shown], arrays[shown], *gallery)
        folder.finish(metrics)  # last, since it marks the run as finished

    def _options(self, own_distance: bool) -> dict[str, Any]:
        """The baseline's features are compared by the evaluator's metric: they know no other distance."""
        distance = self.distance if own_distance else None
        if isinstance(distance, nn.Module):
            distance.to(self.rank.device)
        return {"distance": on_arrays(distance, self.rank.device)} if distance else {}
