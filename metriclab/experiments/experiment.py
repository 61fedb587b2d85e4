"""One experiment: its data and model, and the protocol that trains and scores them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from metriclab.console import say
from metriclab.data.samples import Samples, encode
from metriclab.errors import InputError
from metriclab.experiments.dashboards import reporting_to
from metriclab.experiments.dataset import describe, parts_of
from metriclab.experiments.features import FeatureCache
from metriclab.experiments.recipe import Recipe
from metriclab.models.embedder import Embedder, Head
from metriclab.models.inputs import Images, Inputs, Vectors
from metriclab.runs.config import Config
from metriclab.runs.folder import RunFolder, write_embeddings
from metriclab.runs.model import load_model, save_model
from metriclab.training.health import collapse, not_finite
from metriclab.training.loader import BatchStream
from metriclab.training.module import MetricModule, weights_of
from metriclab.training.ranks import Rank
from metriclab.training.supervisor import Best, Listener, Scores, Supervisor


def _untrained_features(cache: FeatureCache | None, samples: Samples, name: str) -> Tensor:
    if cache is None:
        return torch.tensor(samples.vectors, dtype=torch.float32)
    return cache.features(samples, f"Embedding {name} images with the untrained backbone")


PASSES = 8  # over the training images, when `trainer.max_steps` is `auto`


class Experiment:
    """Making one reads and checks everything, and writes nothing to the run folder."""

    def __init__(self, recipe: Recipe, rank: Rank) -> None:
        self.recipe, self.rank = recipe, rank
        data, backbone = recipe.data, recipe.backbone
        check, self.size = recipe.read()
        check.require_usable()
        self.splits = data.split(check.samples)
        self.parts = parts_of(self.splits)
        self.notes = [*check.warnings(), *describe(self.splits)]
        self.labels = encode(self.splits.train.labels)[1]

        torch.manual_seed(recipe.run.seed)
        encoder = (
            backbone.encoder(recipe.head.pooling, self.size, data.resize) if backbone and self.size else None
        )
        width = encoder.width if encoder else check.samples.vectors.shape[1]  # type: ignore[union-attr]
        self.model = Embedder(encoder, recipe.head.create(width))
        self.inherits_head = bool(recipe.run.init_from) and self._inherit(Path(recipe.run.init_from or ""))
        self.method = recipe.method(self.labels, self.model.head.dim)

        # What trains is the head alone, on features computed once, or else the whole model on images.
        fine_tunes = backbone is not None and not backbone.frozen
        self.on_features = backbone is None or (backbone.frozen and data.cache_features)
        self.optimizer = recipe.optimizer.settled(
            encoder if fine_tunes else None, bool(backbone and backbone.from_scratch)
        )
        self.max_steps = (
            recipe.trainer.max_steps if recipe.trainer.max_steps != "auto" else self._usual_steps()
        )
        if self.max_steps and not fine_tunes and recipe.head.frozen:
            raise InputError(
                "With a frozen head and no backbone to train, nothing can learn. Set trainer.max_steps=0."
            )
        self._features: dict[str, Tensor] = {}

    def settled_config(self) -> Config:
        """The config, with the value chosen for each `auto` that decides what is learned."""
        config = self.recipe.config
        chosen = {
            "data": {"image_size": self.size} if self.size else {},
            "head": {"dim": self.model.head.dim},
            "optimizer": {name: getattr(self.optimizer, name) for name in ("lr", "head_lr", "loss_lr")},
            "trainer": {"max_steps": self.max_steps},
        }
        return config | {section: config[section] | values for section, values in chosen.items()}

    def run(self, trainer: Trainer, folder: RunFolder, listeners: Sequence[Listener] = ()) -> None:
        recipe, rank, model = self.recipe, self.rank, self.model
        for line in (*self.notes, self._plan()):
            say(line)
        if recipe.trainer.sync_batch_norm and model.encoder:
            from timm.layers import convert_sync_batchnorm  # torch's own drops timm's fused activations

            model.encoder.network = convert_sync_batchnorm(model.encoder.network)
        model.to(rank.device)
        cache = model.encoder and FeatureCache(model.encoder, rank, recipe.data.cache_features)
        wanted = {"train": self.on_features, "val": True}
        for name, part in self.parts.items():
            if wanted.get(name, recipe.run.score_test):
                self._features[name] = _untrained_features(cache, part, name)
        untrained = Embedder(model.encoder, Head(model.head.width, None))
        untrained_weights = weights_of(untrained)

        self.network = Embedder(None, model.head) if self.on_features else model
        inputs, seed = self._inputs("train"), recipe.run.seed
        workers = (
            0 if self.on_features and recipe.trainer.workers == "auto" else recipe.trainer.loader_workers
        )
        stream = BatchStream(
            inputs,
            self.method.sampler,
            lambda rows: rank.embed(self.network, inputs, rows),
            rank,
            seed,
            workers,
        )
        module = MetricModule(
            self.network,
            self.method,
            torch.from_numpy(self.labels),
            self.optimizer,
            self.max_steps,
            seed,
            rank,
        )
        supervisor = Supervisor(
            module, stream, folder, recipe.trainer, self._validate if "val" in self.parts else None
        )

        with reporting_to(recipe.dashboard if rank.is_first else None, folder, module.step) as log:
            supervisor.listeners = [log, *listeners]
            if not supervisor.resumed:
                baseline = start = None
                fitted = self.inherits_head or self._fit_head(cache)
                if "val" in self.parts:
                    features = self._features["val"]
                    baseline = self._score("val", untrained.head(features))
                    with torch.no_grad():
                        start = self._score("val", model.head(features.to(rank.device))) if fitted else None
                supervisor.begin(baseline, start)
            best = supervisor.fit(trainer)
            if best.weights is None:
                untrained.load_state_dict(untrained_weights)
            else:
                self.network.load_state_dict(best.weights)
            self._finish(folder, best, model if best.weights else untrained, untrained.head)

    def _fit_head(self, cache: FeatureCache | None) -> bool:
        head, backbone, total = self.recipe.head, self.recipe.backbone, len(self.labels)
        # The features of a network that learns from scratch say nothing of what they will be.
        if head.fit_images == 0 or (
            head.fit_images and backbone and backbone.from_scratch and not backbone.frozen
        ):
            return False
        rows = np.linspace(0, total - 1, min(head.fit_images or total, total)).astype(int)
        if "train" in self._features:
            features = self._features["train"][rows]
        else:
            features = _untrained_features(cache, self.splits.train.take(rows), "train")
        head.fit(self.model.head, features, torch.from_numpy(self.labels[rows]))
        return True

    def _inputs(self, part: str) -> Inputs:
        if self.on_features or self.model.encoder is None:
            return Vectors(self._features[part])
        return Images(
            self.parts[part].image, self.model.encoder.spec.preprocessing, self.recipe.data.augmentation
        )

    def _embed(self, part: str) -> Tensor:
        return self.rank.embed(
            self.network, self._inputs(part), np.arange(len(self.parts[part])), f"Embedding {part} images"
        )

    def _validate(self, step: int) -> Scores:
        embeddings = self._embed("val")
        if not embeddings.isfinite().all():
            raise not_finite("embeddings", step)
        if (embeddings == embeddings[0]).all():
            raise collapse(step)
        return self._score("val", embeddings)

    def _score(self, part: str, embeddings: Tensor, gallery: Tensor | None = None) -> Scores:
        evaluator, samples = self.recipe.evaluator, self.parts[part]
        searched: dict[str, Any] = {}
        if gallery is not None:
            found: Samples = self.parts["gallery"]
            searched = {"gallery": gallery, "gallery_labels": found.labels, "gallery_groups": found.groups}
        score = evaluator.retrieval if part == "val" else evaluator
        return self.rank.first_does(
            lambda: score(embeddings, samples.labels, groups=samples.groups, **searched)
        )

    def _finish(self, folder: RunFolder, best: Best, kept: Embedder, normalise: Head) -> None:
        """Score test once, and write the results. `metrics.json` goes last: it marks the run as finished."""
        untrained = {
            part: normalise(features) for part, features in self._features.items() if part != "train"
        }
        embeddings = {part: self._embed(part) for part in untrained} if best.weights else untrained
        metrics = {"step": best.step, "val": best.scores, "test": None, "baseline": None}
        if "test" in embeddings:
            metrics["test"] = self._score("test", embeddings["test"], embeddings.get("gallery"))
            metrics["baseline"] = self._score("test", untrained["test"], untrained.get("gallery"))
        metrics |= {
            "kept": "trained" if best.weights else "baseline",
            "test_classes_seen": self.splits.test_classes_seen,
        }
        if self.rank.is_first:
            save_model(kept, folder.path)
            for part, values in embeddings.items():
                write_embeddings(folder.embeddings_file(part), values.cpu().numpy(), self.parts[part])
            folder.finish(metrics)

    def _inherit(self, run: Path) -> bool:
        """Take an earlier run's weights. True if its head fits as well as its backbone."""
        old, new = load_model(run.expanduser()), self.model
        if old.encoder and new.encoder:
            try:
                new.encoder.network.load_state_dict(old.encoder.network.state_dict())
            except RuntimeError:
                raise InputError(
                    f"init_from: {run} has the backbone {old.encoder.spec.name} at {old.encoder.spec.preprocessing.size} px, which does not fit this run's. Set backbone= and data.image_size= to match."
                ) from None
        fits = old.head.projection is not None and (old.head.width, old.head.dim) == (
            new.head.width,
            new.head.dim,
        )
        if bool(old.encoder) != bool(new.encoder) or not (fits or old.encoder):
            raise InputError(f"init_from: the model in {run} takes other inputs than this run has.")
        if fits:
            new.head.load_state_dict(old.head.state_dict())
        self.notes.append(
            f"Starting from the {'weights' if fits else 'backbone, but not the head,'} of {run}."
        )
        return fits

    def _usual_steps(self) -> int:
        steps = PASSES * len(self.labels) // self.recipe.run.batch_size
        return min(max(steps, 300 if self.on_features else 100), 10_000)

    def _plan(self) -> str:
        recipe, choices = self.recipe, self.recipe.config["choices"]
        model = "A head"
        if recipe.backbone:
            model = f"{recipe.backbone.name} at {self.size} px"
            if self.on_features:
                model += ", frozen (embedded once, so with no augmentation)"
        method = ", ".join(
            f"{group}={choices[group]}"
            for group in ("loss", "miner")
            if choices.get(group) not in (None, "none")
        )
        hardware = f"{self.rank.count} × " * (self.rank.count > 1) + self.rank.device.type
        precision = str(self.rank.dtype).removeprefix("torch.")
        return f"{model}: {method}; {self.max_steps:,} steps of {recipe.run.batch_size} on {hardware} in {precision}."
