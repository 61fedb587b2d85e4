"""Builds what a config's `_target_` names, after checking the settings against its signature."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any, get_type_hints

from hydra.utils import instantiate
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from metriclab.errors import InputError, unknown
from metriclab.runs.config import NOTES, Config

SHAPE_KEYS = ("num_classes", "embedding_dim", "embedding_size")  # `auto` here is filled in from the run


def build(node: Any, where: str, shape: dict[str, int] | None = None, **given: Any) -> Any:
    """The object for a config node, `where` being its dotted name. `given` are arguments from the run."""
    if not isinstance(node, dict):
        return node
    settings = {
        key: shape[key]
        if shape and key in shape and value == "auto"
        else build(value, f"{where}.{key}", shape)
        for key, value in node.items()
        if key not in (*NOTES, "_target_")
    }
    if "_target_" not in node:
        return settings
    target = locate(node["_target_"], where)
    check_settings(target, settings, where)
    try:
        return target(**settings, **given)
    except (InputError, OSError):
        raise
    except (TypeError, ValueError, AssertionError) as error:  # how other libraries refuse their arguments
        raise InputError(f"{where}: {node['_target_']} refused its settings: {error}") from error


def check(node: Any, where: str, apart: tuple[str, ...] = ()) -> None:
    """Check a node that cannot be built until the data is read. Keys in `apart` are not its arguments."""
    if not isinstance(node, dict):
        return
    settings = {key: value for key, value in node.items() if key not in (*NOTES, "_target_")}
    for key, value in settings.items():
        check(value, f"{where}.{key}")
    if "_target_" in node:
        plain = {
            key: value for key, value in settings.items() if key not in apart and not isinstance(value, dict)
        }
        known = {key: value for key, value in plain.items() if not (key in SHAPE_KEYS and value == "auto")}
        check_settings(locate(node["_target_"], where), known, where)


def take(settings_class: Any, node: Config, where: str) -> tuple[Any, Config]:
    """A dataclass made from those of a node's keys that it has, and the rest of the node."""
    own = {field.name for field in fields(settings_class)}
    settings = {key: build(value, f"{where}.{key}") for key, value in node.items() if key in own}
    check_settings(settings_class, settings, where)
    return settings_class(**settings), {key: value for key, value in node.items() if key not in own}


def check_settings(target: Callable[..., Any], settings: Config, where: str) -> None:
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints: dict[str, Any] = {}
    with suppress(NameError):  # annotations that only a type checker can resolve
        hints = get_type_hints(target.__init__ if inspect.isclass(target) else target)
    for key, value in settings.items():
        name = f"{where}.{key}".lstrip(".")
        if key not in parameters and not takes_any:
            raise unknown("setting", name, [f"{where}.{known}" for known in parameters])
        if key in hints and isinstance(value, str | int | float | list | None):
            _check_value(name, value, hints[key])


def _check_value(name: str, value: Any, hint: Any) -> None:
    try:
        with suppress(PydanticUserError):  # a type that no config value could have been checked against
            adapter = TypeAdapter(hint)
            # Text and lists may stand for paths and tuples, which a config lacks. Nothing else is converted.
            converted = adapter.validate_python(value)
            if not isinstance(value, str | list) or isinstance(converted, int | float):
                adapter.validate_python(value, strict=True)
    except ValidationError as error:
        wanted = dict.fromkeys(
            item["msg"].removeprefix("Input should be ").split(", unable")[0] for item in error.errors()
        )
        raise InputError(f"{name} must be {' or '.join(wanted)}, not {value!r}.") from None


def locate(target: str, where: str) -> Callable[..., Any]:
    try:
        return instantiate({"_target_": target, "_partial_": True}).func
    except Exception as error:
        cause = error
        while cause.__cause__:
            cause = cause.__cause__  # type: ignore[assignment]
        raise InputError(f"{where}._target_: cannot import {target} ({cause}).") from error
