"""Checks the paths that users give to read from. It loads no library, so a command can refuse one at once."""

import os
import re
import shlex
from difflib import get_close_matches
from pathlib import Path

from metriclab.choices import BUILT_IN
from metriclab.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".gif", ".bmp", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif"),
)
JSON_LINES, PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES, *PARQUET)
_RUN_FILES = ("model.json", "model.safetensors", "last.ckpt")


def existing(given: str | Path, kind: str, advice: str = "") -> Path:
    """`given` with `~` expanded. If nothing is there, the error offers a similar name, or else `advice`."""
    path = Path(expanded := os.path.expanduser(given))  # noqa: PTH111 (unlike Path's, it never raises)
    if os.path.exists(expanded):  # noqa: PTH110 (nor does this)
        return path
    nearest = get_close_matches(path.name, [other.name for other in path.parent.glob("*")], 1, 0.8)
    hint = f"Did you mean {path.with_name(nearest[0])}?" if nearest and nearest != [path.name] else advice
    raise InputError(f"There is no {kind} at {shlex.quote(str(given))}. {hint}".strip())


def require_folder(given: str | Path) -> Path:
    if not (path := existing(given, "folder")).is_dir():
        raise InputError(f"{given} is a file, not a folder.")
    return path


def require_images(given: str | Path) -> Path:
    return existing(given, "folder or CSV")


def require_data(root: str | Path, kind: str | None) -> Path:
    """`root`, if the choice `data=kind` can read such a path."""
    path = existing(root, "data", "To fetch CUB-200-2011, add data.download=true." * (kind == "cub"))
    if kind in (("csv", "vectors") if path.is_dir() else ("folder",)):
        wanted = "a file" if path.is_dir() else "a folder"
        raise InputError(
            f"data={kind} reads {wanted}, and {root} is not one. Try {data_overrides(str(root))}"
        )
    return path


def require_run(given: str | Path, hint: str = "") -> Path:
    """`given`, if it is the folder of a finished run. `hint` ends the error for any other folder."""
    path = existing(given, "run folder")
    if (path / "model.json").is_file():
        return path
    if path.name in _RUN_FILES and path.is_file():
        raise InputError(f"{given} is only a part of a run. Give the run's folder, {path.parent}.")
    if (path / "run.json").is_file():
        raise InputError(f"The run in {given} has not finished. Train with run_dir={given} to go on.")
    inner = max(path.glob("*/model.json"), default=None)
    advice = f"one run's folder, such as {inner.parent}" if inner else "a folder that training wrote"
    raise InputError(f"{given} is not a run. Give {advice}. {hint}".strip())


def enclosing_sweep(run: Path) -> Path | None:
    """The folder of the sweep or study that `run` lies in, if any."""
    return next((folder for folder in run.absolute().parents if (folder / "sweep.json").is_file()), None)


def require_model(given: str | Path) -> None:
    """Refuse what is not a finished run, a backbone's name, or a file that may be an index."""
    if is_backbone(given):
        return
    path = existing(given, "run folder")
    if path.name in _RUN_FILES or not path.is_file():
        require_run(given, "The run is the first argument.")


def require_index(given: str | Path) -> Path:
    making = "Make one with `metriclab index {} IMAGES -o INDEX`."
    path = existing(given, "index file", making.format("RUN"))
    if not path.is_file():
        run = shlex.quote(str(given)) if (path / "model.json").is_file() else "RUN"
        found = "a folder" if path.is_dir() else "no regular file"
        raise InputError(f"{given} is {found}, and an index is one file. {making.format(run)}")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{given} is a photo, not a metriclab index. The index comes first.")
    return path


def is_backbone(name: str | Path) -> bool:
    """Whether `name` is a choice of `backbone` that names its network, and no run's folder."""
    names = {
        file.stem
        for file in BUILT_IN.glob("backbone/[!_]*.yaml")
        if re.search("(?m)^name: (?!auto)\\w", file.read_text("utf-8"))
    }
    return (
        str(name) in names and not Path(name, "model.json").exists() and not Path(name, "run.json").exists()
    )


def is_npz(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz"


def kind_of_data(path: str) -> str | None:
    """The choice of `data` that reads what lies at `path`, if anything does."""
    if not os.path.exists(full := os.path.expanduser(path)):  # noqa: PTH110, PTH111 (these never raise)
        return None
    return "folder" if Path(full).is_dir() else "vectors" if is_npz(path) else "csv"


def data_overrides(path: str) -> str | None:
    """The overrides that train on what lies at `path`, for someone who typed the path alone."""
    return (kind := kind_of_data(path)) and f"data={kind} data.root={shlex.quote(path)}"
