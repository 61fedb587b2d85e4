"""Refuses a wrong path at once, where the library would first spend seconds on importing torch."""

import argparse
import shlex
from difflib import get_close_matches
from pathlib import Path

from metriclab.errors import InputError
from metriclab.runs.backbones import is_backbone

_RUN_FILES = ("model.json", "model.safetensors", "last.ckpt")
_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".avif", ".tif", ".tiff", ".bmp", ".gif")


def existing(given: str | Path, kind: str, advice: str = "") -> Path:
    path = Path(given).expanduser()
    if given and path.exists():
        return path
    nearest = get_close_matches(path.name, [other.name for other in path.parent.glob("*")], 1, 0.8)
    hint = f"Did you mean {path.with_name(nearest[0])}?" if nearest else advice
    raise InputError(f"There is no {kind} at {shlex.quote(str(given))}. {hint}".strip())


def require_model(given: str | Path) -> None:
    if is_backbone(given):
        return
    path = existing(given, "run folder")
    if path.name in _RUN_FILES and path.is_file():
        raise InputError(f"{given} is only a part of a run. Give the run's folder, {path.parent}.")
    if path.is_dir() and not (path / "model.json").is_file():
        if (path / "run.json").is_file():
            raise InputError(f"The run in {given} has not finished. Train with run_dir={given} to go on.")
        inner = max(path.glob("*/model.json"), default=None)
        advice = f"one run's folder, such as {inner.parent}" if inner else "a folder that training wrote"
        raise InputError(f"{given} is not a run. As RUN, the first argument, give {advice}.")


def require_images(given: str | Path) -> None:
    existing(given, "folder or CSV")


def require_index(given: str) -> None:
    making = "Make one with `metriclab index {} IMAGES -o INDEX`."
    path = existing(given, "index file", making.format("RUN"))
    if path.is_dir():
        run = shlex.quote(given) if (path / "model.json").is_file() else "RUN"
        raise InputError(f"{given} is a folder, and an index is one file. {making.format(run)}")
    if path.suffix.lower() in _PHOTOS:
        raise InputError(f"{given} is a photo, not a metriclab index. The index comes first.")


def require_data(args: argparse.Namespace) -> None:
    """The paths among an experiment's overrides, unless its jobs or its reader may look elsewhere."""
    from metriclab.experiments.overrides import data_overrides, key_of, literal_path

    typed = {key_of(item): literal_path(item) or item.partition("=")[2] for item in args.overrides}
    if args.cfg or args.config_dir or typed.keys() & {"hydra/launcher", "data._target_"}:
        return
    if typed.get("init_from", "null") != "null":
        existing(typed["init_from"], "run folder")
    kind, root = typed.get("data"), typed.get("data.root", "null")
    if root == "null" or "data.download" in typed:
        return
    path = existing(root, "data", "To fetch CUB-200-2011, add data.download=true." * (kind == "cub"))
    if kind in (("csv", "vectors") if path.is_dir() else ("folder",)):
        wanted = "a file" if path.is_dir() else "a folder"
        raise InputError(f"data={kind} reads {wanted}, and {root} is not one. Try {data_overrides(root)}")
