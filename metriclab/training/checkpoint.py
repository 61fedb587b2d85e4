"""`last.ckpt`: all that a run needs to go on, as tensors and plain values."""

from pathlib import Path
from typing import Any

import torch

from metriclab.errors import InputError, RunError
from metriclab.storage import replacing, require_format

FORMAT = 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"format": FORMAT} | state, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ or error  # torch reports a failed write as its own bookkeeping error
        kept = "The previous checkpoint is whole: run" if path.exists() else "Run"
        raise RunError(
            f"Could not write {path} ({cause}). {kept} the same command with run_dir={path.parent} once "
            "there is room."
        ) from error


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever a stray byte leads it to
            raise InputError(f"{path} is damaged. Delete it to start this run again from step 0.") from error
    require_format(state.get("format") if isinstance(state, dict) else None, FORMAT, path)
    return state
