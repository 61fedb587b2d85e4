"""`metriclab.train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metriclab.choices import config_groups
from metriclab.errors import InputError
from metriclab.experiments.config import compose_config
from metriclab.experiments.overrides import kind_of_data, override_for
from metriclab.experiments.run import run_experiment
from metriclab.runs.folder import RunFolder
from metriclab.training.datamodule import MetricDataModule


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
    """
    folder = Path(config_dir) if config_dir else None
    groups = config_groups(folder)
    values = _data_settings(data, groups["data"]) | {"run_dir": run_dir} | settings | dict(overrides or {})
    if "loss" in values and not isinstance(values["loss"], str):
        values.setdefault("miner", "none")  # there is no file to name its usual one
    values = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in values.items()
    }
    objects = {key: value for key, value in values.items() if not _is_plain(value)}
    objects |= {} if transform is None else {"data.transform": transform}
    for key in values:
        if (group := key.partition(".")[0]) in objects and key != group:
            raise InputError(f"{key} cannot change the {group} that you gave as an object. Set it there.")

    typed = [
        f"{key}={value or 'none'}"
        if key.partition("@")[0] in groups
        else "++" * key.startswith("trainer.") + override_for(key, value)
        for key, value in (
            values | {"data._target_": "given"} if "data._target_" in objects else values
        ).items()
        if (key not in objects or key == "data._target_")
        and (key, value) not in (("experiment", None), ("run_dir", None))
    ]
    config = compose_config(typed, folder)
    callbacks = objects.pop("callbacks", ())
    for key, value in objects.items():
        group, _, name = key.partition(".")
        if group not in groups:
            raise InputError(f"{key} is no part that takes an object. The parts: {', '.join(groups)}.")
        if name:
            config[group][name] = value
        else:
            config[group], config["choices"][group] = value, getattr(value, "__name__", type(value).__name__)
    return run_experiment(config, callbacks=callbacks)


def _data_settings(data: Any, choices: Sequence[str]) -> dict[str, Any]:
    if data is None or (isinstance(data, str) and data in choices and not Path(data).exists()):
        return {"data": data} if data else {}
    if isinstance(data, str | os.PathLike):
        if not (kind := kind_of_data(os.fspath(data))):
            raise InputError(
                f"There is no data at {os.fspath(data)!r}. Give a folder, a CSV or an .npz file."
            )
        return {"data": kind, "data.root": data}
    values: dict[str, Any] = {"data": "dataset", "data._target_": lambda: data}
    if isinstance(data, MetricDataModule):
        values |= {
            "batch_size": data.batch_size,
            "per_class": data.per_class,
            "trainer.workers": data.num_workers,
        }
        values |= {"seed": data.seed} | (
            {} if data.sampler.__module__.endswith("class_balanced") else {"sampler": data.sampler}
        )
    if getattr((data.train if isinstance(data, MetricDataModule) else data)[0][0], "ndim", 0) == 1:
        values |= {"backbone": "none", "head": "linear"}
    return values


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, list | tuple)
        else isinstance(value, str | int | float | None)
    )
