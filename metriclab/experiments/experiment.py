"""One experiment: its data and model, and the protocol that trains and scores them."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from metriclab.console import say, say_once
from metriclab.data.samples import encode, sample_of
from metriclab.errors import InputError
from metriclab.experiments.blending import blend
from metriclab.experiments.dashboards import reporting_to
from metriclab.experiments.dataset import describe
from metriclab.experiments.features import FeatureCache
from metriclab.experiments.recipe import Recipe
from metriclab.experiments.scoring import Scorer
from metriclab.experiments.start import fit_head, inherit
from metriclab.mining.class_means import point_at_class_means
from metriclab.models.embedder import Embedder, Head
from metriclab.models.heads import LinearHead
from metriclab.models.inputs import Images, Inputs, Vectors
from metriclab.runs.config import Config
from metriclab.runs.folder import RunFolder
from metriclab.runs.lineage import Lineage
from metriclab.runs.model import lineage_of
from metriclab.training.health import require_sound, require_usable_start
from metriclab.training.loader import BatchStream
from metriclab.training.module import MetricModule, weights_of
from metriclab.training.ranks import Rank
from metriclab.training.supervisor import Listener, Supervisor

PASSES = 8  # over the training images, when `trainer.max_steps` is `auto`


class Experiment:
    """Making one reads and checks everything, and writes nothing to the run folder."""

    def __init__(self, recipe: Recipe, rank: Rank, download: bool = True) -> None:
        self.recipe, self.rank = recipe, rank
        data, backbone = recipe.data, recipe.backbone
        check, self.size = recipe.checked
        check.require_usable()
        parent, run_dir = (
            Path(path).expanduser() if path else None
            for path in (recipe.run.init_from, recipe.config["run_dir"])
        )
        inherited = lineage_of(parent) if parent else Lineage()
        self.splits = data.split(check, inherited, run_dir)
        self.parts = dict(self.splits.parts)
        self.lineage = inherited.after(self.splits.train.labels, check.pictures[self.splits.rows["train"]])
        self.notes = [*check.warnings(), *describe(self.splits)]
        if data.train_images and data.train_images < len(train := self.splits.train):
            self.parts["train"] = train.take(sample_of(encode(train.labels)[1], data.train_images))
            self.notes.append(f"Training on a sample of {data.train_images:,}.")
        self.labels = encode(self.parts["train"].labels)[1]

        torch.manual_seed(recipe.run.seed)
        encoder, self.train_size = None, None
        if backbone and self.size:
            encoder = backbone.encoder(recipe.head.pooling, self.size, data.resize, download)
            self.train_size = data.train_size_for(encoder)
        width = encoder.width if encoder else check.samples.vectors.shape[1]  # type: ignore[union-attr]
        self.model = Embedder(encoder, recipe.head.create(width))
        self.inherits_head = False
        if parent:
            self.inherits_head = inherit(self.model, parent)
            taken = "weights" if self.inherits_head else "backbone, but not the head,"
            self.notes.append(f"Starting from the {taken} of {recipe.run.init_from}.")
        self.method = recipe.method(self.labels, self.model.head.dim)

        # What trains is the head alone, on features computed once, or else the model, on images or tokens.
        fine_tunes = backbone is not None and not backbone.frozen
        self.on_features = backbone is None or (backbone.frozen and data.cache_features)
        held_out = len(check.samples) - len(self.splits.train)
        self.on_tokens = data.caches_tokens(
            encoder, len(self.labels), held_out, recipe.config["overrides"], self.train_size
        )
        from_scratch = bool(backbone and backbone.from_scratch)
        self.optimizer = recipe.optimizer.settled(encoder if fine_tunes else None, from_scratch)
        self.max_steps = (
            recipe.trainer.max_steps if recipe.trainer.max_steps != "auto" else self._usual_steps()
        )
        if self.max_steps and not fine_tunes and recipe.head.frozen:
            raise InputError(
                "With a frozen head and no backbone to train, nothing can learn. Set trainer.max_steps=0."
            )

    def settled_config(self) -> Config:
        """The config, with the value chosen for each `auto` that decides what is learned."""
        config = self.recipe.config
        chosen: dict[str, dict] = {
            "head": {"dim": self.model.head.dim},
            "optimizer": {name: getattr(self.optimizer, name) for name in ("lr", "head_lr", "loss_lr")},
            "trainer": {"max_steps": self.max_steps},
        }
        if self.recipe.backbone and self.model.encoder:
            blocks, share = self.recipe.backbone.settled(self.model.encoder)
            chosen["backbone"] = {"train_blocks": blocks, "drop_tokens": share}
            chosen["data"] = {"image_size": self.size, "cache_tokens": self.on_tokens}
        return config | {section: config[section] | values for section, values in chosen.items()}

    def run(self, trainer: Trainer, folder: RunFolder, listeners: Sequence[Listener] = ()) -> None:
        recipe, rank, model = self.recipe, self.rank, self.model
        say_once("\n".join(self.notes))
        say(self._plan())
        if recipe.trainer.sync_batch_norm and model.encoder:
            from timm.layers import convert_sync_batchnorm  # torch's own drops timm's fused activations

            model.encoder.network = convert_sync_batchnorm(model.encoder.network)
        model.to(rank.device)
        self.caches = self._caches()
        scored = [name for name in self.parts if name == "val" or (name != "train" and recipe.run.score_test)]
        features = {name: self._untrained_features(name) for name in ["train"] * self.on_features + scored}
        scorer = Scorer(self.splits, recipe.evaluator, rank, {name: features[name] for name in scored})
        baseline = Embedder(model.encoder, Head(model.head.width, None))
        baseline_weights = weights_of(baseline)

        network = Embedder(None, model.head) if self.on_features else model
        inputs = {
            name: Vectors(features[name]) if self.on_features else self._inputs(name)
            for name in self.parts
            if name in ("train", *scored)
        }

        def embed(part: str, step: int) -> Tensor:
            rows = np.arange(len(self.parts[part]))
            return require_sound(rank.embed(network, inputs[part], rows, f"Embedding {part} images"), step)

        validate = (lambda step: scorer.validation(embed("val", step))) if "val" in scored else None
        module, stream = self._training(network, inputs["train"])
        supervisor = Supervisor(module, stream, folder, recipe.trainer, validate)
        with reporting_to(recipe.dashboard if rank.is_first else None, folder, module.step) as log:
            supervisor.listeners = [log, *listeners]
            if not supervisor.resumed:
                fitted = self.inherits_head or self._fit_head(scorer)
                supervisor.begin(
                    scorer.validation_of(baseline.head), scorer.validation_of(model.head) if fitted else None
                )
            best = supervisor.fit(trainer)
            if best.weights is None:
                baseline.load_state_dict(baseline_weights)
                kept, embeddings = baseline, None
            else:
                network.load_state_dict(best.weights)
                if best.step and recipe.backbone and recipe.backbone.blend:
                    best = blend(model, best, baseline_weights, recipe.backbone.blend, validate)
                kept, embeddings = model, {part: embed(part, best.step) for part in scored}
            baseline_is = "inherited" if recipe.run.init_from else "untrained"
            rank.first_does(lambda: scorer.finish(folder, best, kept, embeddings, self.lineage, baseline_is))

    def _caches(self) -> dict[str, FeatureCache]:
        """Each part's cache. Parts of one image size share theirs."""
        if not (encoder := self.model.encoder):
            return {}
        at = cache(partial(FeatureCache, encoder, self.rank, self.recipe.data.cache_features, self.on_tokens))
        return {part: at(self.train_size if part == "train" else None) for part in self.parts}

    def _training(self, network: Embedder, inputs: Inputs) -> tuple[MetricModule, BatchStream]:
        rank, seed, settings = self.rank, self.recipe.run.seed, self.recipe.trainer
        workers = (
            0 if not isinstance(inputs, Images) and settings.workers == "auto" else settings.loader_workers
        )
        embed, labels = partial(rank.embed, network, inputs), torch.from_numpy(self.labels)
        return (
            MetricModule(network, self.method, labels, self.optimizer, self.max_steps, seed, rank),
            BatchStream(inputs, self.method.sampler, embed, rank, seed, workers),
        )

    def _fit_head(self, scorer: Scorer) -> bool:
        kind, backbone = self.recipe.head, self.recipe.backbone
        # The mean of a network that learns from scratch says nothing of what it will be.
        learns_from_scratch = backbone is not None and backbone.from_scratch and not backbone.frozen
        if kind.fit_images == 0 or (kind.fit_images and learns_from_scratch):
            if kind.fit_images and type(kind) is not LinearHead:
                say("The backbone learns from scratch, so the head starts as a random one.")
            return False
        rows, proxies = sample_of(self.labels, kind.fit_images), self.method.loss.proxies
        if proxies is not None:  # each needs an image of its class
            classes, firsts = np.unique(self.labels, return_index=True)
            rows = np.union1d(rows, firsts[~np.isin(classes, self.labels[rows])])
        features, labels = self._untrained_features("train", rows), torch.from_numpy(self.labels[rows])
        fit_head(self.model.head, kind, features, labels, scorer)
        if proxies is not None:  # or the first steps would chase random ones
            point_at_class_means(proxies, self.model.head(features.to(self.rank.device)), labels)
        return True

    def _untrained_features(self, part: str, rows: np.ndarray | slice = slice(None)) -> Tensor:
        samples = self.parts[part].take(rows)
        if not self.caches:
            return require_usable_start(torch.tensor(samples.vectors, dtype=torch.float32))
        return require_usable_start(self.caches[part].features(samples, part))

    def _inputs(self, part: str) -> Inputs:
        if self.on_tokens and (self.max_steps or part != "train"):
            return self.caches[part].tokens(self.parts[part], part)
        return Images(self.parts[part].image, self.caches[part].preprocessing, self.recipe.data.augmentation)

    def _usual_steps(self) -> int:
        steps = PASSES * len(self.labels) // self.recipe.run.batch_size
        return min(max(steps, 300 if self.on_features else 100), 10_000)

    def _plan(self) -> str:
        recipe, choices = self.recipe, self.recipe.config["choices"]
        model = "A head"
        if recipe.backbone:
            model = f"{recipe.backbone.name} at {self.size} px"
            if self.train_size:
                model += f", trained at {self.train_size}"
            if self.on_features:
                model += ", frozen (embedded once, so with no augmentation)"
            if self.on_tokens:
                model += ", on cached tokens (so with no crops or flips)"
        method = ", ".join(
            f"{group}={choices[group]}"
            for group in ("loss", "miner")
            if choices.get(group) not in (None, "none")
        )
        hardware = f"{self.rank.count} × " * (self.rank.count > 1) + self.rank.device.type
        precision = str(self.rank.dtype).removeprefix("torch.")
        work = f"{self.max_steps:,} steps of {recipe.run.batch_size}"
        return f"{model}: {method}; {work} on {hardware} in {precision}."


def rehearse(recipe: Recipe) -> Experiment:
    """Meet every error that would keep training from starting, but download no weights."""
    return Experiment(recipe, Rank(torch.device("cpu")), download=False)
