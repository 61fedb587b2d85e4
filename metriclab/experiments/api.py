"""`metriclab.train`."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import nn

from metriclab.choices import config_groups
from metriclab.errors import InputError, unknown
from metriclab.experiments.config import compose_config
from metriclab.experiments.overrides import override_for
from metriclab.experiments.run import run_experiment
from metriclab.models.custom import OPTIONS
from metriclab.paths import existing, kind_of_data
from metriclab.runs.folder import RunFolder
from metriclab.samplers import ClassBalancedSampler
from metriclab.training.datamodule import MetricDataModule

_PLACES = {"backbone": "encoder.network.body.", "head": "head."}  # of their weights in a stored model


def train(
    data: Any = None,
    *,
    run_dir: str | Path | None = None,
    transform: Any = None,
    overrides: Mapping[str, Any] | None = None,
    config_dir: str | Path | None = None,
    **settings: Any,
) -> RunFolder:
    """Train, score and store a model, as `metriclab train` does. The same call resumes an unfinished run.

    Args:
        data: A folder of class folders, a list of photos such as a CSV, an .npz file of vectors, a
            `MetricDataModule`, a torch data set to split by class, or a choice such as "cub". The default is
            the built-in glyphs.
        run_dir: The run's folder. The default is a new one under `runs`.
        transform: Called on each training photo, as a PIL image, before the built-in augmentation.
        overrides: Settings by their dotted names, as in `{"trainer.max_steps": 50}`. Any argument of
            Lightning's Trainer can stand under `trainer`.
        config_dir: A folder of your own configs.
        **settings: A top-level setting, such as `seed` or `batch_size`, or a part. A part is a config's name,
            as in `loss="arcface"`, or an object: modules for `backbone`, `head` and `loss`, which are trained
            in place; callables for `miner` and `distance`; factories for `optimizer`, `scheduler`, `sampler`
            and `module`, as `MetricModule` and `MetricDataModule` take them; an `evaluator`; and lists for
            `callbacks` and `logger`.

    Returns:
        The finished run: its `path`, `metrics()`, `curves()` and `config()`.

    Raises:
        InputError: A name, value or file is wrong.
        RunError: The run started and could not finish.

    Examples:
        ```python
        run = metriclab.train("photos", loss="arcface", time_limit="10m", run_dir="runs/shop")
        print(run.metrics()["test"]["map@r"])
        ```
    """
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides takes a dictionary, as in overrides={"trainer.max_steps": 50}.')
    folder = Path(config_dir) if config_dir else None
    groups = config_groups(folder)
    values = _data_settings(data, groups["data"]) | settings | dict(overrides or {})
    if run_dir:
        values["run_dir"] = run_dir
    if transform:
        values["data.transform"] = transform
    if isinstance(values.get("trainer"), dict):
        values |= {f"trainer.{name}": value for name, value in values.pop("trainer").items()}
    values |= {key: value.item() for key, value in values.items() if isinstance(value, np.generic)}
    if not _is_plain(values.get("loss")):
        values.setdefault("miner", "none")  # there is no file to name its usual one

    objects = {key: values.pop(key) for key in list(values) if not _is_plain(values[key])}
    networks = {key: objects[key] for key in _PLACES if isinstance(objects.get(key), nn.Module)}
    given = [name for name in OPTIONS if "backbone" in networks and f"backbone.{name}" in values]
    options = {name: values.pop(f"backbone.{name}") for name in given}
    for key in [*values, *objects]:
        if (group := key.partition(".")[0]) in objects and key != group:
            raise InputError(f"{key} cannot change the {group} that you gave as an object. Set it there.")
    if "data._target_" in objects:
        values["data._target_"] = "given"  # Hydra insists on a value

    config = compose_config([_override(key, value, groups) for key, value in values.items()], folder)
    callbacks = objects.pop("callbacks", ())
    for key, value in objects.items():
        group, _, name = key.partition(".")
        if group not in groups:
            raise unknown("part", key, groups)
        if name:
            config[group][name] = value
        else:
            config[group], config["choices"][group] = value, getattr(value, "__name__", type(value).__name__)
    if options:
        config["backbone"] = {"network": networks["backbone"], **options}
    with _from_the_cpu(objects.values()):
        run = run_experiment(config, callbacks=callbacks)
    weights = load_file(run.path / "model.safetensors") if networks else {}
    for name, network in networks.items():  # other processes, or an earlier call, may have done the training
        place = _PLACES[name]
        own = {key.removeprefix(place): weights[key] for key in weights if key.startswith(place)}
        network.load_state_dict(own, strict=False)
    return run


@contextmanager
def _from_the_cpu(parts: Iterable[Any]) -> Iterator[None]:
    """A run builds its model on the CPU and then moves it. The user's modules end where they began."""
    modules = [part for part in parts if isinstance(part, nn.Module)]
    devices = {part: value.device for part in modules for value in (*part.buffers(), *part.parameters())}
    try:
        for part in devices:
            part.cpu()
        yield
    finally:
        for part, device in devices.items():
            part.to(device)


def _data_settings(data: Any, choices: Sequence[str]) -> dict[str, Any]:
    if data is None:
        return {}
    if isinstance(data, str) and data in choices and not Path(data).exists():
        return {"data": data}
    if isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        existing(path, "data", "Give a folder, a CSV or an .npz file.")
        return {"data": kind_of_data(path), "data.root": path}
    values: dict[str, Any] = {"data": "dataset", "data._target_": lambda: data}
    is_module = isinstance(data, MetricDataModule)
    if is_module:
        values |= {name: getattr(data, name) for name in ("batch_size", "per_class", "seed")}
        values["trainer.workers"] = data.num_workers
        values["sampler"] = "class_balanced" if data.sampler is ClassBalancedSampler else data.sampler
    elif not hasattr(data, "__getitem__") or not len(data):
        raise InputError(f"Give a path, or a map-style data set with rows, not this {type(data).__name__}.")
    is_vectors = getattr((data.train if is_module else data)[0][0], "ndim", 0) == 1
    return values | ({"backbone": "none", "head": "linear"} if is_vectors else {})


def _override(key: str, value: Any, groups: Collection[str]) -> str:
    if key.partition("@")[0] in groups:
        choice = f"[{','.join(value)}]" if value and isinstance(value, list | tuple) else value
        return f"{key}={choice or 'null'}"
    override = override_for(key, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return f"++{override}" if key.startswith("trainer.") else override


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | os.PathLike | None)
