"""Names in the user's terms: for metrics, for data, and for what sets one run apart from others."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from metriclab.reports.discovery import Run
from metriclab.reports.paths import without_home

_GROUPS = (
    "experiment",
    "data",
    "backbone",
    "head",
    "loss",
    "miner",
    "sampler",
    "distance",
    "module",
    "optimizer",
    "scheduler",
    "callbacks",
    "trainer",
)
_METRICS = {
    "r_precision": "R-precision",
    "map@r": "MAP@R",
    "map": "mAP",
    "mrr": "MRR",
    "nmi": "NMI",
    "knn_accuracy": "k-NN accuracy",
    "lr": "Learning rate",
}
_BASELINE = (
    *("backbone.name", "backbone.library", "backbone.pretrained", "backbone.weights"),
    *("head.pooling", "data.image_size", "data.resize", "init_from", "backbone._target_"),
)
RANKED_BY = "map@r"
PARTS = {"train": "training", "val": "validation", "test": "test", "gallery": "gallery"}


def metric_name(key: str) -> str:
    if key.startswith("reranked_"):
        return f"Re-ranked {metric_name(key.removeprefix('reranked_'))}"
    return _METRICS.get(key) or key.replace("_", " ").capitalize().replace("Tar@far", "TAR@FAR")


def recall_ks(keys: Iterable[str]) -> list[int]:
    return sorted(int(key.removeprefix("recall@")) for key in keys if key.startswith("recall@"))


def headline_metrics(keys: Iterable[str]) -> list[str]:
    return [*(f"recall@{k}" for k in recall_ks(keys)[:1]), RANKED_BY]


def data_name(run: Run) -> str:
    choice, root = run.config["choices"].get("data"), run.config.get("data", {}).get("root")
    own = choice in ("folder", "csv", "vectors") and root and PurePath(without_home(root)).name
    return own or str(choice)


def part_size(run: Run, part: str) -> str:
    size, unit = run.record["splits"][part], "images" if run.config.get("backbone") else "vectors"
    return f"{size['images']:,} {unit} in {size['classes']:,} classes"


def method_name(run: Run) -> str:
    choices = run.config["choices"]
    groups = [group for group in ("loss", "miner") if choices.get(group) not in (None, "none")]
    return " ".join(f"{group}={choices[group]}" for group in groups)


def as_typed(value: Any) -> str:
    """A setting's value as it would stand in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def typed_settings(run: Run) -> dict[str, str]:
    """The settings that a user can type, with values as they would be typed."""
    return {key: as_typed(value) for key, value in run.settings.items() if "._" not in key}


def varying(runs: Sequence[Run], keys: Iterable[str] | None = None) -> list[str]:
    """Those of `keys` (by default, of all settings) in which the runs differ."""
    keys = [key for run in runs for key in run.settings] if keys is None else keys
    return [key for key in dict.fromkeys(keys) if len({repr(run.settings.get(key)) for run in runs}) > 1]


def row_names(runs: Sequence[Run], swept: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """A name for each run, and the settings in which the runs differ without their names saying so.

    A name has the choices and the `swept` settings that vary. Runs that share those also get just enough
    other settings to tell them apart, so that tuned values and values that follow from others stay out.
    Runs on different data get the same name if only that data, its recipe or such values set them apart.
    """
    tables = [
        [run for run in runs if run.scored_on == key] for key in dict.fromkeys(run.scored_on for run in runs)
    ]
    within = {key for table in tables for key in varying(table)}
    choices = [run.config["choices"] if len(tables) == 1 else _on_any_data(run) for run in runs]
    chosen = [group for group in _GROUPS if len({choice.get(group) for choice in choices}) > 1]
    for group in {"data", "experiment"}.intersection(chosen):
        if all(len({run.config["choices"].get(group) for run in table}) == 1 for table in tables):
            chosen.remove(group)
    default_miners = all(run.config["choices"].get("miner") == _default_miner(run) for run in runs)
    shown = [group for group in chosen if group != "miner" or group in swept or not default_miners]
    pairs = {(choice.get("miner"), choice.get("sampler")) for choice in choices}
    if "miner" in shown and len(pairs) == len(dict(pairs)):
        shown = [group for group in shown if group != "sampler"]  # the miner has chosen it
    methods = [[f"{group}={choice[group]}" for group in shown if choice.get(group)] for choice in choices]

    asked = [key for key in varying(runs, swept) if key in within or not key.startswith("data.")]
    needed: list[list[str]] = []
    for method in methods:
        same = {run.path for run, its in zip(runs, methods, strict=True) if its == method}
        alike = ([run for run in table if run.path in same] for table in tables)
        needed.append([key for each in alike for key in _distinguishing_keys(each, [*asked, *varying(each)])])
    # A setting of a choice that varies, such as a margin, means something else in each, so it stays with it.
    common = [key for key in varying(runs) if key.partition(".")[0] not in chosen]
    named = [*asked, *(key for key in common if any(key in keys for keys in needed))]

    names = []
    for run, method, keys in zip(runs, methods, needed, strict=True):
        settings = [key for key in dict.fromkeys([*named, *keys]) if key in run.settings]
        words = [*method, *(_override(key, run.settings[key]) for key in settings)]
        names.append(" ".join(words) or method_name(run))
    return names, [key for key in common if key not in named]


def baseline_name(run: Run) -> str:
    """What to call the model that the run started from."""
    return "inherited" if run.config.get("init_from") else "untrained"


def baseline_keys(runs: Sequence[Run]) -> tuple[str, ...]:
    """The settings that decide the scores of these runs' starting models."""
    targets = (str(run.settings.get("backbone._target_", "metriclab.")) for run in runs)
    return _BASELINE if all(target.startswith("metriclab.") for target in targets) else (*_BASELINE, "code")


def baseline_names(runs: Sequence[Run]) -> list[str]:
    """Names for the runs' starting models."""
    names, keys = [], baseline_keys(runs)
    for run in runs:
        alike = [other for other in runs if baseline_name(other) == baseline_name(run)]
        marks = [_override(key, run.settings.get(key)) for key in _distinguishing_keys(alike, keys)]
        names.append(" ".join([baseline_name(run), *marks]))
    return names


def split_marks(run: Run, same_name: Sequence[Run]) -> str:
    """What tells this run's split from those of other runs on data of the same name."""
    keys = varying(same_name, ("data.split_seed", "data.fold", "data.val_fraction", "data.test_fraction"))
    marks = [_override(key, run.settings.get(key)) for key in keys]
    return ", ".join([*marks, f"split {run.record['fingerprint'][:8]}"])


def _distinguishing_keys(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Each of `keys` that tells apart some runs that the earlier keys do not."""
    kept, marks = [], [""] * len(runs)
    for key in dict.fromkeys(keys):
        finer = [f"{mark} {run.settings.get(key)!r}" for mark, run in zip(marks, runs, strict=True)]
        if len(set(finer)) > len(set(marks)):
            kept.append(key)
            marks = finer
    return kept


def _on_any_data(run: Run) -> dict[str, Any]:
    """The run's choices, with a recipe such as `cub_best` as `*_best`."""
    choices = run.config["choices"]
    data, _, kind = (choices.get("experiment") or "").partition("_")
    return choices | {"experiment": f"*_{kind}"} if kind and data == choices.get("data") else choices


def _default_miner(run: Run) -> str | None:
    return (run.config.get("loss") or {}).get("default_miner")


def _override(key: str, value: Any) -> str:
    if key.endswith("._target_"):
        return f"{key.removesuffix('._target_')}={str(value).rpartition('.')[2]}"
    return f"{key}={as_typed(value)}"
