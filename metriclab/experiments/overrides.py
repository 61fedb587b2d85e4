"""Hydra overrides as typed on a command line, where paths are literal."""

from collections.abc import Sequence
from itertools import product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from metriclab.errors import InputError

PATH_KEYS = ("data.root", "run_dir", "init_from", "backbone.weights")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def literal_path(override: str) -> str | None:
    """The path that an override sets, as typed. Hydra's grammar would split it at commas, or reject it."""
    value = override.partition("=")[2]
    is_path = key_of(override) in PATH_KEYS or key_of(override).endswith(".matrix")
    if not is_path or value in ("", "null"):
        return None
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if quoted else value


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise InputError(
            f"Cannot read the override '{override}'. Write name=value, and put a value with spaces or "
            "brackets in quotes: \"name='a (b)'\"."
        ) from error


def values_of(override: str) -> list[str]:
    """`loss=a,b` as `loss=a` and `loss=b`. Any other override stands for itself."""
    if literal_path(override) is not None or not (parsed := parse(override)).is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise InputError(f"'{override}' is no list of values. `metriclab tune` searches ranges.")
    return [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()]


def grid(overrides: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """Every combination of the listed values: each as all its overrides, and those of them that vary."""
    axes = [list(dict.fromkeys(values_of(override))) for override in overrides]
    return [
        (list(job), [value for value, axis in zip(job, axes, strict=True) if len(axis) > 1])
        for job in product(*axes)
    ]
