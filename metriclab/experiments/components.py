"""Builds what a config's `_target_` names, after checking the settings against its signature."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from hydra.utils import instantiate
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from metriclab.errors import InputError, root_cause, unknown
from metriclab.runs.config import FILLED_IN, NOTES, Config


def build(node: Any, where: str, **given: Any) -> Any:
    """The object for a config node, `where` being its dotted name. `given` are arguments from the run.

    What is no config node is the user's own object, and stands for itself.
    """
    if isinstance(node, list):
        return [build(item, where) for item in node]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {key: build(value, f"{where}.{key}") for key, value in node.items() if key not in NOTES}
    make = factory(node, where)
    return make if node.get("_partial_") and not given else make(**given)


def factory(node: Any, where: str) -> Callable[..., Any]:
    """What `node` names, with its settings bound. It is called with what only the run knows."""
    if not isinstance(node, dict):
        return node
    target, positional = locate(node, where), build(node.get("_args_", []), where)
    settings = {key: build(value, f"{where}.{key}") for key, value in _arguments(node).items()}
    check_settings(target, settings, where)

    def make(*args: Any, **given: Any) -> Any:
        try:
            return target(*positional, *args, **given | settings)
        except (InputError, OSError):
            raise
        except (TypeError, ValueError, AssertionError, ImportError) as error:  # how other libraries refuse
            raise InputError(f"{where}: {node['_target_']} refused its settings: {error}") from error

    return make


def check(node: Any, where: str, required: bool = False) -> None:
    """Check a node that cannot be built until the data is read."""
    if isinstance(node, list):
        for item in node:
            check(item, where)
    if not isinstance(node, dict):
        return
    for key, value in _arguments(node).items():
        check(value, f"{where}.{key}")
    if "_target_" in node or required:
        filled_in = {key for key in FILLED_IN if node.get(key) == "auto"}
        nodes = {key for key, value in node.items() if isinstance(value, dict) or "_target_" in repr(value)}
        plain = {key: value for key, value in _arguments(node).items() if key not in filled_in | nodes}
        check_settings(locate(node, where), plain, where)


def take(settings_class: Any, node: Config, where: str) -> tuple[Any, Config]:
    """A dataclass made from those of a node's keys that it has, and the rest of the node."""
    own = {field.name for field in fields(settings_class)}
    settings = {key: build(value, f"{where}.{key}") for key, value in node.items() if key in own}
    check_settings(settings_class, settings, where)
    return settings_class(**settings), {key: value for key, value in node.items() if key not in own}


def check_settings(target: Callable[..., Any], settings: Config, where: str) -> None:
    parameters, hints = signature_of(target)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key, value in settings.items():
        name = f"{where}.{key}".lstrip(".")
        if key not in parameters and not takes_any:
            raise unknown("setting", name, [f"{where}.{known}" for known in parameters])
        if key in hints and isinstance(value, str | int | float | list | None):
            _check_value(name, value, hints[key])


@cache
def signature_of(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], dict[str, Any]]:
    """The parameters of a class or function, and their types."""
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # annotations that only a type checker can resolve
        hints = get_type_hints(target.__init__ if inspect.isclass(target) else target)
    return dict(inspect.signature(target).parameters), hints


def add_import_paths(config_dir: str | Path | None) -> None:
    """Let a `_target_` name the user's own classes. Their folders go last, so as to shadow nothing."""
    folders = [str(Path(folder).resolve()) for folder in (config_dir, Path.cwd()) if folder]
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def locate(node: Config, where: str) -> Any:
    """The class or function that `node` names."""
    if "_target_" not in node:
        raise InputError(f"The file for {where} needs a _target_: the dotted name of its class.")
    if not isinstance(target := node["_target_"], str):
        return target
    module, _, name = target.rpartition(".")
    if found := getattr(sys.modules.get(module), name, None):  # Hydra takes milliseconds to find it again
        return found
    try:
        return instantiate({"_target_": target, "_partial_": True}).func
    except Exception as error:
        raise InputError(f"{where}._target_: cannot import {target} ({root_cause(error)}).") from error


def _arguments(node: Config) -> Config:
    return {key: value for key, value in node.items() if key not in (*NOTES, "_target_", "_args_")}


def _check_value(name: str, value: Any, hint: Any) -> None:
    try:
        with suppress(PydanticUserError):  # a type that no config value could have been checked against
            adapter = _adapter(hint)
            # Text and lists may stand for paths and tuples, which a config lacks. Nothing else is converted.
            converted = adapter.validate_python(value)
            if not isinstance(value, str | list) or isinstance(converted, int | float):
                adapter.validate_python(value, strict=True)
    except ValidationError as error:
        wanted = dict.fromkeys(re.findall(r"Input should be (.+?)(?:, unable| \[type)", str(error)))
        raise InputError(
            f"{name} must be {' or '.join(wanted) or 'of another kind'}, not {value!r}."
        ) from None


_adapter = cache(TypeAdapter)
