"""Makes a run's plan: probe, choose a recipe, time it, and give the steps the time that is left."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from metriclab.errors import InputError
from metriclab.experiments.dataset import Source, read, split
from metriclab.experiments.experiment import Experiment, build_experiment
from metriclab.experiments.planner import recipes
from metriclab.experiments.planner.backbones import Shortlist
from metriclab.experiments.planner.clock import Clock, in_words, timed
from metriclab.experiments.planner.conditions import conditions_of, workload_of
from metriclab.experiments.planner.costs import Costs, Workload
from metriclab.experiments.planner.probes import Probes
from metriclab.experiments.planner.recipes import LEAST_STEPS, Conditions, Recipe
from metriclab.experiments.planner.settings import LOSS, Plan, open_settings, with_plan
from metriclab.experiments.planner.timing import measure
from metriclab.experiments.settings import Settings
from metriclab.runs.config import Config
from metriclab.training.distributed import Rank

_AIM, _LATEST = 0.99, 1.05  # of the limit
_SOFTMAX_CLASSES = range(10, 2000)  # with fewer or more, the normalized softmax has not been tried


@dataclass(frozen=True)
class _Trial:
    """Chosen settings, the experiment that they give, and what its work takes on this machine."""

    values: dict[str, Any]
    experiment: Experiment
    costs: Costs

    @property
    def rows_per_step(self) -> int:
        settings = self.experiment.settings
        return settings.run.batch_size * settings.trainer.accumulate_grad_batches


class Planner:
    """Plans what `config` leaves open. `pinned` are choices that have been made already, by dotted name."""

    def __init__(self, config: Config, pinned: dict[str, Any], clock: Clock, rank: Rank) -> None:
        self.config, self.pinned, self.clock, self.rank = config, pinned, clock, rank
        self.names, self.settings = open_settings(config) - pinned.keys(), self._with(pinned)
        self._first_checked: tuple[float, int] | None = None  # when, and how many
        self.source, self.checking = timed(lambda: read(self.settings, self._require_time_to_check))
        self.data = split(self.source, self.settings)

    def plan(self) -> tuple[Plan, Source]:
        """The plan, and the data as it must be read for that plan."""
        if not self.source.image_size:
            return self._scheduled(self._trial({}), [])
        (shortlist, given), slowness = self._probed(), 1.0
        for _ in range(3):  # a recipe may prove much slower than it was estimated to be
            recipe, steps = recipes.best_recipe(shortlist.candidates, given, self._seconds(given) / slowness)
            trial = self._trial(self._settings_of(recipe, steps, shortlist, given))
            work, own_steps = recipe.workload(given), round(steps * given.batch_size / trial.rows_per_step)
            enough = own_steps if given.steps else max(own_steps // 2, LEAST_STEPS)
            if trial.costs.total(work, enough) <= self._left():
                break
            if recipe == recipes.best_recipe(shortlist.candidates, given, 0)[0]:  # none is cheaper
                break
            measured, estimated = trial.costs.total(work, own_steps), recipe.costs(given).total(work, steps)
            slowness = max(slowness, self.rank.count * measured / estimated)
        return self._scheduled(trial, shortlist.report(given), own_steps, recipe, given)

    def backbone(self) -> str:
        """The name that a plan would choose."""
        shortlist, given = self._probed()
        return recipes.best_recipe(shortlist.candidates, given, self._seconds(given))[0].backbone.name

    def _probed(self) -> tuple[Shortlist, Conditions]:
        limit = self.clock.limit
        given = conditions_of(self.settings, self.data, self.names, self.checking if limit else None)
        rank = self.rank if limit else replace(self.rank, dtype=torch.float32)  # the same on any machine
        probes = Probes.of(self.data.splits, int(min(max(4 * self._seconds(given), 192), 768)), rank)
        shortlist = Shortlist(self.settings, probes, self.clock, is_open="backbone.name" in self.names)
        given = shortlist.start(given)
        return shortlist, shortlist.widen(given, self._seconds(given))

    def _settings_of(self, recipe: Recipe, steps: int, shortlist: Shortlist, given: Conditions) -> dict:
        values = recipe.settings(given.work) | {"head.fit_images": recipes.head_fit_images(recipe.sample)}
        if self.clock.limit and recipe.blocks:
            values["data.cache_tokens"] = recipe.is_cached(given)
        if given.frozen or (self.settings.backbone and self.settings.backbone.from_scratch):
            return values
        seen, augmentation = steps * given.batch_size, self.settings.data.augmentation
        flips = augmentation and augmentation.flip and not recipe.is_cached(given)
        # A flip adds nothing until photos are seen again.
        if (
            flips
            and "data.augmentation.flip" in self.names
            and (seen < 3 * recipe.sample or shortlist.flips_hurt)
        ):
            values["data.augmentation.flip"] = False
        classes, devices = len(set(self.data.splits.train.labels.tolist())), self.rank.count
        if "loss.scale" in self.names and classes in _SOFTMAX_CLASSES:
            size = 32 if given.steps else next((size for size in (16, 32, 64) if seen <= 750 * size), 128)
            values |= {"batch_size": devices * math.ceil(size / devices), "per_class": 2, "head.frozen": True}
            values |= {"loss.scale": round(max(1.8 * math.log(classes), 7.0), 1), "optimizer.loss_lr": 1e-3}
        return values

    def _trial(self, values: dict[str, Any]) -> _Trial:
        values, source = values | self.pinned, self.source
        settings = self._with(values)
        if source.image_size and (size := settings.data.image_size) not in ("auto", source.image_size):
            has_reduced_copies = source.check.samples.reduced_paths is not None
            source = read(settings) if has_reduced_copies else replace(source, image_size=int(size))
        experiment, building = timed(lambda: build_experiment(settings, source))
        seconds = min(0.012 * (self.clock.limit or 0), 20)
        return _Trial(values, experiment, measure(experiment, self.rank, seconds, building))

    def _scheduled(
        self,
        trial: _Trial,
        reasons: list[str],
        steps: int = 0,
        recipe: Recipe | None = None,
        given: Conditions | None = None,
    ) -> tuple[Plan, Source]:
        """Choose the steps, and what follows from them. With no limit, they are `steps` if they are open."""
        costs, limit, deadline = trial.costs, self.clock.limit, None
        is_open = "trainer.max_steps" in self.names
        steps = (LEAST_STEPS if limit else steps) if is_open else trial.experiment.resolved.max_steps
        work = self._workload(trial, steps)
        if limit and (least := self.clock.spent + costs.total(work, steps)) > _LATEST * limit:
            raise self._too_short(least)
        if limit and is_open:
            steps, epochs = max(costs.steps_within(work, self._left()), steps), self._most_epochs(given)
            if steps > (most := max(100, int(epochs * work.train / trial.rows_per_step))):
                steps = most
                reasons = [*reasons, f"The run ends before its limit, since {epochs:.0f} epochs are plenty."]
            ending = 1.15 * (costs.validation(work) + costs.after_training(work))  # it will be slower too
            deadline = self.clock.began + _LATEST * limit - ending

        values = trial.values | {"trainer.max_steps": steps}
        values["trainer.val_every"] = max(1, math.ceil(steps / max(work.validations, 1)))
        if recipe and given and recipe.blocks:
            values["optimizer.lr"] = recipes.learning_rate(recipe, given, steps, trial.rows_per_step)
        values = {name: values[name] for name in with_plan(self.config, values).get("plan", ())}
        expected = f"Expected time: {in_words(self.clock.spent + costs.total(work, steps))}."
        lines = expected, *reasons, *_described(values, trial)
        return Plan(values, lines, deadline), trial.experiment.data.source

    def _workload(self, trial: _Trial, steps: int) -> Workload:
        """If the validations are open, there are up to five, in a twenty-fifth of the spare time."""
        experiment, costs = trial.experiment, trial.costs
        work = workload_of(experiment.data, experiment.settings, _validations(experiment, steps))
        if "trainer.val_every" not in self.names:
            return work
        spare = self._left() - costs.total(replace(work, validations=0), steps)
        count = 0.04 * spare / max(costs.validation(work), 1e-9)
        return replace(work, validations=int(min(max(count, 1), 5)))

    def _most_epochs(self, given: Conditions | None) -> float:
        backbone = self.settings.backbone
        return 2 * given.most_epochs if given and backbone and not backbone.from_scratch else 1000

    def _with(self, values: dict[str, Any]) -> Settings:
        """The user's own objects are copied, since trials change them."""
        config = with_plan(self.config, values)
        return Settings.of(
            config | deepcopy({key: config.get(key) for key in ("backbone", "head", "loss", "miner")})
        )

    def _left(self) -> float:
        return _AIM * (self.clock.limit or math.inf) - self.clock.spent

    def _seconds(self, given: Conditions) -> float:
        """Of one device's work, that a recipe may take."""
        return self.rank.count * self._left() if self.clock.limit else recipes.default_seconds(given)

    def _require_time_to_check(self, done: int, total: int) -> None:
        """Refuse at once if the check of the photos alone would take far too long."""
        since, before = self._first_checked = self._first_checked or (self.clock.spent, done)
        if not self.clock.limit or (taken := self.clock.spent - since) < 2 or done == before:
            return
        if (rest := taken / (done - before) * (total - done)) > max(self.clock.limit, 10):
            raise self._too_short(self.clock.spent + 2 * rest + 0.01 * total)

    def _too_short(self, least: float) -> InputError:
        return InputError(
            f"time_limit={self.config['time_limit']} is too short for this data, these settings and this "
            f"machine. The least that can be met is about time_limit={in_words(1.15 * least + 1)}."
        )


def _validations(experiment: Experiment, steps: int) -> int:
    is_auto = "trainer.val_every" in experiment.resolved.config["resolved"]
    return min(5, steps) if is_auto else math.ceil(steps / experiment.resolved.val_every)


def _described(values: dict[str, Any], trial: _Trial) -> list[str]:
    words = [f"loss={LOSS}"] * ("loss.scale" in values)
    words += [f"{name}={str(value).lower()}" for name, value in values.items() if value is not None]
    megabytes = 4e-6 * sum(weight.numel() for weight in trial.experiment.model.parameters())
    each = 1000 * (trial.costs.cache_held_out + trial.costs.embed_held_out)
    return [
        f"Plan: {' '.join(words) or 'nothing was left open.'}",
        f"Cost to serve: {megabytes:,.1f} MB of weights, and {each:,.1f} ms to embed each input here.",
    ]
