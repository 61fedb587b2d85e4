"""Hydra overrides as typed on a command line, where paths are literal."""

import json
import math
import re
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from metriclab.errors import InputError
from metriclab.paths import data_overrides
from metriclab.runs.config import key_of

PATH_KEYS = ("data.root", "data.image_root", "run_dir", "init_from", "backbone.weights")
MAX_JOBS = 1_000


def literal_path(override: str) -> str | None:
    """The path that an override sets, as typed. Hydra's grammar would split it at commas, or reject it."""
    _, equals, value = override.partition("=")
    is_path = key_of(override) in PATH_KEYS or key_of(override).endswith(".matrix")
    if not (is_path and equals) or value == "null":
        return None
    if value in ("", "''", '""'):  # as an unset shell variable leaves it; it would mean the current folder
        raise InputError(f"{key_of(override)} is empty. Write the path right after the = sign.")
    in_quotes = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if in_quotes else value


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        if data := data_overrides(override):
            advice = f"To use it as the data, write {data}"
        elif "=" in override.strip("="):
            advice = "Put a value with spaces or brackets in quotes: \"name='a (b)'\"."
        else:
            advice = "Write name=value, with no space around the sign."
        raise InputError(f"Cannot read the override '{override}'. {advice}") from error


def values_of(override: str) -> list[str]:
    """`loss=a,b` as `loss=a` and `loss=b`. Any other override stands for itself."""
    if literal_path(override) is not None or not (parsed := parse(override)).is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise InputError(f"'{override}' is no list of values. `metriclab tune` searches ranges.")
    if parsed.is_hydra_override() or parsed.value_type is ValueType.GLOB_CHOICE_SWEEP:
        raise InputError(f"Cannot sweep '{override}'. List the values of a run's own settings: seed=0,1,2.")
    values = list(islice(parsed.sweep_string_iterator(), MAX_JOBS + 1))
    if not 0 < len(values) <= MAX_JOBS:
        raise InputError(f"'{override}' must list from 1 to {MAX_JOBS:,} values.")
    return [f"{parsed.get_key_element()}={value}" for value in values]


def grid(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of the listed values. Of two overrides for one setting, the later counts."""
    axes = {key_of(override): dict.fromkeys(values_of(override)) for override in overrides}
    if (size := math.prod(map(len, axes.values()))) > MAX_JOBS:
        raise InputError(f"This grid has {size:,} jobs, and the limit is {MAX_JOBS:,}. Try `metriclab tune`.")
    return [list(job) for job in product(*axes.values())]


def override_for(key: str, value: Any) -> str:
    """The override that sets a single value."""
    if not isinstance(value, str):
        return f"{key}={json.dumps(value)}"
    return f"{key}={value}" if literal_path(f"{key}={value}") == value else f"{key}={quoted(value)}"


def without_interpolation(value: Any) -> Any:
    """`value` escaped so that OmegaConf gives it back as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    """`text` as an override's value, whatever signs it has."""
    return QuotedString(without_interpolation(text), Quote.single).with_quotes()
