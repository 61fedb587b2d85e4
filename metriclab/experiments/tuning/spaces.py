"""What `metriclab tune` searches: the `search` entries of a config, and ranges typed as overrides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, QuotedString, RangeSweep, ValueType
from optuna import Trial

from metriclab.errors import InputError
from metriclab.experiments.overrides import literal_path, parse, values_of
from metriclab.range_checks import is_number
from metriclab.runs.config import Config, flatten, hyperparameters, key_of

# Searching these would pick the easiest validation, not the best model.
_PROTOCOL = (
    *("seed", "score_test", "tune", "evaluator"),
    *("data.split_seed", "data.fold", "data.val_fraction", "data.test_fraction"),
)


@dataclass(frozen=True)
class Range:
    """A numeric hyperparameter, searched from `low` to `high`."""

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and self.low <= value <= self.high

    def suggest(self, trial: Trial, name: str) -> float:
        if self.whole:
            return trial.suggest_int(name, int(self.low), int(self.high), log=self.log)
        return trial.suggest_float(name, self.low, self.high, log=self.log)


@dataclass(frozen=True)
class Choice:
    """A categorical hyperparameter."""

    values: tuple[Any, ...]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def suggest(self, trial: Trial, name: str) -> Any:
        return trial.suggest_categorical(name, self.values)


Space = dict[str, Range | Choice]  # by dotted name


def split_ranges(overrides: Sequence[str], multirun: bool) -> tuple[list[str], dict[str, Any]]:
    """The ordinary overrides, and those that ask for a search, in the form of `search` entries."""
    ordinary = []
    ranges: dict[str, Any] = {}
    for override in overrides:
        parsed = None if literal_path(override) is not None else parse(override)
        if parsed is None or not parsed.is_sweep_override():
            ordinary.append(override)
        elif parsed.value_type is ValueType.SIMPLE_CHOICE_SWEEP:
            if not multirun:
                raise InputError(
                    f"'{override}' lists several values. Add -m to tune a method for each, or write "
                    "choice(...) around a setting's values to search among them."
                )
            ordinary.append(override)
        elif isinstance(sweep := parsed.value(), IntervalSweep):
            ranges[key_of(override)] = {"low": sweep.start, "high": sweep.end, "log": "log" in sweep.tags}
        else:
            values_of(override)  # refuses globs and endless ranges
            values = list(sweep.range()) if isinstance(sweep, RangeSweep) else sweep.list  # type: ignore[union-attr]
            ranges[key_of(override)] = [v.text if isinstance(v, QuotedString) else v for v in values]
    return ordinary, ranges


def space_of(config: Config, overrides: Sequence[str], ranges: dict[str, Any]) -> Space:
    """The config's spaces, less the settings that `overrides` fix, with `ranges` over them."""
    fixed, settings = set(map(key_of, overrides)), flatten(config)
    entries = {name: entry for name, entry in _entries(config).items() if name not in fixed} | ranges
    for name in entries:
        if name in config["choices"]:
            raise InputError(f"{name} cannot be searched. To tune each choice, write -m {name}=a,b.")
        if name in settings and (name not in hyperparameters(config) or _is_protocol(name)):
            raise InputError(f"{name} cannot be searched: it is no part of the model or of how it learns.")
    return {name: _read(name, entry, settings.get(name)) for name, entry in entries.items()}


def _is_protocol(name: str) -> bool:
    return name in _PROTOCOL or name.partition(".")[0] in _PROTOCOL


def _entries(node: Config, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in node.items():
        if key == "search" and value is not None:
            if not isinstance(value, dict):
                raise InputError(f"{prefix}search must give a range or a list for each setting's name.")
            found |= {f"{prefix}{name}": entry for name, entry in value.items() if entry is not None}
        elif isinstance(value, dict):
            found |= _entries(value, f"{prefix}{key}.")
    return found


def _read(name: str, entry: Any, usual: Any) -> Range | Choice:
    if isinstance(entry, list) and entry and not any(isinstance(value, list | dict) for value in entry):
        return Choice(tuple(entry))
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys() <= {"low", "high", "log"}:
        raise InputError(
            f"The space for {name} must be a list of single values or {{low: 1, high: 9, log: false}}, "
            f"not {entry}."
        )
    low, high, log = entry["low"], entry["high"], entry.get("log", False)
    if not (is_number(low) and is_number(high) and low < high and isinstance(log, bool)):
        raise InputError(f"The range for {name} needs two numbers, the lower first, not {entry}.")
    if log and low <= 0:
        raise InputError(f"The range for {name} is logarithmic, so it must start above 0, not at {low}.")
    # Whole numbers if the setting is one; where it is `auto` or null, if the bounds were written as such.
    counts = isinstance(usual if is_number(usual) else low + high, int)
    return Range(low, high, log, whole=counts and low % 1 == high % 1 == 0)
