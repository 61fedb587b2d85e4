"""Makes a run's plan: probe, choose a recipe, time it, and give the steps the time that is left."""

import math
from dataclasses import dataclass, replace
from typing import Any

from metriclab.errors import InputError
from metriclab.experiments.dataset import Source, read, split
from metriclab.experiments.experiment import Experiment, build_experiment
from metriclab.experiments.planner import recipes
from metriclab.experiments.planner.backbones import Search, first_choices
from metriclab.experiments.planner.clock import Clock, in_words, now, timed
from metriclab.experiments.planner.costs import Costs
from metriclab.experiments.planner.probes import Probes
from metriclab.experiments.planner.recipes import LEAST_STEPS, Recipe, Situation
from metriclab.experiments.planner.settings import LOSS, Plan, open_settings, with_plan
from metriclab.experiments.planner.situation import situation_of, workload_of
from metriclab.experiments.planner.timing import measure
from metriclab.experiments.settings import Settings
from metriclab.runs.config import Config
from metriclab.training.ranks import Rank

_AIM, _LATEST = 0.99, 1.06  # of the limit
_SOFTMAX_CLASSES = range(10, 2000)  # with fewer or more, the normalized softmax has not been tried


@dataclass(frozen=True)
class _Timed:
    """A recipe's settings, the experiment that they give, and what its work takes on this machine."""

    values: dict[str, Any]
    experiment: Experiment
    costs: Costs


class Planner:
    """Plans what `config` leaves open. `pinned` are choices that have been made already, by dotted name."""

    def __init__(self, config: Config, pinned: dict[str, Any], clock: Clock, rank: Rank) -> None:
        self.config, self.pinned, self.clock, self.rank = config, pinned, clock, rank
        self.names = open_settings(config) - pinned.keys()
        self.settings = Settings.of(with_plan(config, pinned))
        self._checking_since = now()
        self.source, self.checking = timed(lambda: read(self.settings, self._require_time_to_check))
        self.data = split(self.source, self.settings)
        self.lines: list[str] = []

    def plan(self) -> tuple[Plan, Source]:
        """The plan, and the data as it must be read for that plan."""
        if not self.source.image_size:
            return self._finished(self._timed({}), None, None)
        search, given = self.probed()
        slowness = 1.0
        for _ in range(3):
            recipe, steps = self._best(search, given, self._seconds(given) / slowness)
            chosen = self._timed(self._settings_of(recipe, steps, search, given))
            work = recipe.workload(given)
            slowness = chosen.costs.total(work, 0) + chosen.costs.step * steps * self._batches(chosen, given)
            slowness /= recipe.costs(given).total(work, steps) / self.rank.count
            enough = max(steps // 2, LEAST_STEPS) if given.steps is None else steps
            fits = chosen.costs.steps_within(work, self._left()) >= enough * self._batches(chosen, given)
            if not self.clock.limit or fits or recipe == recipes.cheapest_recipe(recipe.backbone, given)[0]:
                break
        self.lines += search.report()
        return self._finished(
            chosen, recipe, replace(given, steps=given.steps if self.clock.limit else steps)
        )

    def probed(self) -> tuple[Search, Situation]:
        assert self.settings.backbone
        given = situation_of(
            self.settings, self.data, self.names, self.checking if self.clock.limit else None
        )
        photos = int(min(max(4 * self._seconds(given), 192), 768))
        search = Search(self.settings, Probes.of(self.data.splits, photos, self.rank), self.clock)
        is_auto, unlimited = "backbone.name" in self.names, self._seconds(given)
        given = search.start(first_choices() if is_auto else (self.settings.backbone.name,), given)
        return search, search.widen(given, self._seconds(given) if self.clock.limit else unlimited, is_auto)

    def backbone(self) -> str:
        """The name that a plan would choose."""
        search, given = self.probed()
        return self._best(search, given, self._seconds(given))[0].backbone.name

    def _left(self) -> float:
        return _AIM * (self.clock.limit or math.inf) - self.clock.spent

    def _seconds(self, given: Situation) -> float:
        """Of one device's work, that a recipe may take."""
        return self.rank.count * self._left() if self.clock.limit else recipes.seconds_unasked(given)

    @staticmethod
    def _best(search: Search, given: Situation, seconds: float) -> tuple[Recipe, int]:
        best = recipes.best_recipe(search.candidates, given, seconds)
        return best or recipes.cheapest_recipe(search.candidates[0], given)

    @staticmethod
    def _batches(chosen: _Timed, given: Situation) -> float:
        """How many of the run's steps make one of those that recipes are compared by."""
        settings = chosen.experiment.settings
        return given.batch_size / settings.run.batch_size / settings.trainer.accumulate_grad_batches

    def _settings_of(self, recipe: Recipe, steps: int, search: Search, given: Situation) -> dict[str, Any]:
        backbone, augmentation = self.settings.backbone, self.settings.data.augmentation
        values = recipe.settings(given.work) | {"head.fit_images": recipes.head_fit_images(recipe.sample)}
        if self.clock.limit and recipe.blocks:
            values["data.cache_tokens"] = recipe.is_cached(given)
        if given.frozen or (backbone and backbone.from_scratch):
            return values
        may_flip = "data.augmentation.flip" in self.names and augmentation and augmentation.flip
        repeats = steps * given.batch_size >= 3 * recipe.sample  # or else a flip has nothing to add
        if may_flip and not recipe.is_cached(given) and (not repeats or search.mirror_matters):
            values["data.augmentation.flip"] = False
        classes = len(set(self.data.splits.train.labels.tolist()))
        if "loss.scale" in self.names and classes in _SOFTMAX_CLASSES:
            values |= {"loss.scale": round(max(1.8 * math.log(classes), 7), 1), "optimizer.loss_lr": 1e-3}
            size = next((size for size in (16, 32, 64) if steps * given.batch_size <= 750 * size), 128)
            size = given.batch_size if given.steps is not None else size
            values |= {"batch_size": size * self.rank.count, "per_class": 2, "head.frozen": True}
        return values

    def _timed(self, values: dict[str, Any]) -> _Timed:
        values, source = values | self.pinned, self.source
        settings = Settings.of(with_plan(self.config, values))
        if source.image_size and (size := settings.data.image_size) not in ("auto", source.image_size):
            has_reduced_copies = source.check.samples.copies is not None
            source = read(settings) if has_reduced_copies else replace(source, image_size=int(size))
        experiment, building = timed(lambda: build_experiment(settings, source))
        seconds = min(0.012 * (self.clock.limit or 0), 20)
        return _Timed(values, experiment, measure(experiment, self.rank, seconds, building))

    def _finished(
        self, chosen: _Timed, recipe: Recipe | None, given: Situation | None
    ) -> tuple[Plan, Source]:
        """Settle the steps, and what follows from them."""
        experiment, costs, limit, last_step_by = chosen.experiment, chosen.costs, self.clock.limit, None
        steps, batch = experiment.resolved.max_steps, experiment.settings.run.batch_size
        work = workload_of(
            experiment.data, experiment.settings, math.ceil(steps / experiment.resolved.val_every)
        )
        is_open, fewer = "trainer.max_steps" in self.names, "trainer.val_every" in self.names
        if limit:
            least = costs.total(
                replace(work, validations=1) if fewer else work, LEAST_STEPS if is_open else steps
            )
            if self.clock.spent + least > _LATEST * limit:
                raise self._too_short(self.clock.spent + least)
        if fewer:  # up to five, as far as they take a twenty-fifth of the time
            share = 0.04 * self._left() / max(costs.validation(work), 1e-9) if limit else 3
            work = replace(work, validations=int(min(max(share, 1), 5)))
        if is_open and limit:
            steps = max(costs.steps_within(work, self._left()), LEAST_STEPS)
            epochs = given.most_epochs if given and recipe and recipe.blocks else 100
            if steps > (useful := max(100, int(epochs * work.train / batch))):
                steps = useful
                self.lines.append("Longer training would gain nothing, so the run ends before its limit.")
            last_step_by = (
                self.clock.began + _LATEST * limit - costs.validation(work) - costs.after_training(work)
            )
        elif is_open and given and given.steps:
            steps = round(given.steps * self._batches(chosen, given))
        values = {
            "trainer.max_steps": steps,
            "trainer.val_every": max(1, math.ceil(steps / work.validations)),
        }
        if given and recipe and recipe.blocks:
            values["optimizer.lr"] = recipes.learning_rate(recipe, given, steps, batch)
        values |= chosen.values
        values = {name: values[name] for name in with_plan(self.config, values).get("plan", ())}
        expected = f"Expected time: {in_words(self.clock.spent + costs.total(work, steps))}."
        lines = expected, *self.lines, *_described(values, experiment, costs)
        return Plan(values, lines, last_step_by), experiment.data.source

    def _require_time_to_check(self, done: int, total: int) -> None:
        """Refuse at once if the check of the photos alone would take far too long."""
        if self.clock.limit and done >= 64:
            rest = (now() - self._checking_since) / done * (total - done)
            if rest > max(self.clock.limit, 20):
                raise self._too_short(self.clock.spent + 2 * rest + 0.01 * total)

    def _too_short(self, least: float) -> InputError:
        return InputError(
            f"time_limit={self.config['time_limit']} is too short for this data, these settings and this "
            f"machine. The least that can be met is about time_limit={in_words(1.15 * least + 1)}."
        )


def _described(values: dict[str, Any], experiment: Experiment, costs: Costs) -> list[str]:
    words = [f"loss={LOSS}"] * ("loss.scale" in values)
    words += [f"{name}={str(value).lower()}" for name, value in values.items() if value is not None]
    weights = sum(each.numel() for each in experiment.model.parameters())
    each = 1000 * (costs.cache_held_out + costs.embed_held_out)
    serving = f"To serve: {4 * weights / 1e6:,.0f} MB of weights, and {each:,.1f} ms for each input here."
    return [f"Plan: {' '.join(words) or 'nothing was left open.'}", serving]
