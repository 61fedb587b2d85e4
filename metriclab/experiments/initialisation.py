"""Where training starts: with the head fitted to the backbone, and with a score to beat."""

import numpy as np
import torch
from torch import Tensor

from metriclab.console import say
from metriclab.data.samples import balanced_subset, factorize
from metriclab.experiments.caching import Cached
from metriclab.experiments.scoring import Scorer
from metriclab.mining.class_means import init_at_class_means
from metriclab.models.heads import LinearHead
from metriclab.training.best import Best, weights_of


def starting_point(cached: Cached, scorer: Scorer) -> Best:
    """The model at step 0 or, if it has the shape that was asked for and scores no worse, the baseline."""
    experiment = cached.experiment
    if experiment.settings.head and not experiment.inherits_head:
        _fit_head(experiment.settings.head, cached, scorer)
    scores = scorer.validation_of(experiment.model.head)
    if scores and scorer.baseline_fits and experiment.resolved.keep_start:
        baseline = scorer.validation_of(scorer.baseline.head)
        if baseline and baseline["map@r"] >= scores["map@r"]:
            return Best(0, baseline, None)
    return Best(0, scores, weights_of(cached.network))


def _fit_head(kind: LinearHead, cached: Cached, scorer: Scorer) -> None:
    """Start the head as `kind` prescribes. Where that leaves a choice, validation makes it."""
    experiment, backbone, head = cached.experiment, cached.experiment.settings.backbone, cached.network.head
    # The mean of a network that learns from scratch says nothing of what it will be.
    learns_from_scratch = backbone is not None and backbone.from_scratch and not backbone.frozen
    if kind.fit_images == 0 or (kind.fit_images and learns_from_scratch):
        if kind.fit_images and type(kind) is not LinearHead:
            say("The backbone learns from scratch, so the head starts as a random one.")
        return
    all_labels, proxies = factorize(experiment.data.parts["train"].labels)[1], experiment.loss.proxies
    rows = balanced_subset(all_labels, kind.fit_images)
    if proxies is not None:  # each needs an image of its class
        classes, firsts = np.unique(all_labels, return_index=True)
        rows = np.union1d(rows, firsts[~np.isin(classes, all_labels[rows])])
    features, labels = cached.features("train", rows), torch.from_numpy(all_labels[rows])

    def on_validation(start: tuple[str, dict[str, Tensor]]) -> float:
        head.load_state_dict(start[1])
        return (scorer.validation_of(head) or {})["map@r"]

    starts = cached.rank.on_rank_zero(lambda: list(kind.initial_states(head, features, labels)))
    setting, state = starts[0]
    if len(starts) > 1 and "val" in experiment.data.parts:
        setting, state = max(starts, key=on_validation)
        say(f"Chosen on validation: {setting}.")
    head.load_state_dict(state)
    if proxies is not None:  # or the first steps would chase random ones
        init_at_class_means(proxies, head(features.to(cached.rank.device)), labels)
