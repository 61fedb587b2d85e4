"""timm models that are published in a Hugging Face repository or a folder, with a config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from metriclab.errors import InputError

_INPUT = ("input_size", "crop_pct", "interpolation", "mean", "std")


class Published(NamedTuple):
    architecture: str  # one of timm's own names
    options: dict[str, Any]  # of the architecture
    input: dict[str, Any]  # what the weights were trained on, in timm's words


def is_published(name: str) -> bool:
    """Whether `name` is a place, such as `hf-hub:owner/model`, and not an entry in a library's own list."""
    return name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))


def read_published(name: str) -> Published:
    from timm.models import load_model_config_from_hf

    source, _, place = name.partition(":")
    try:
        if source == "local-dir":
            stored = json.loads(Path(place, "config.json").read_bytes())
            config, architecture = stored.get("pretrained_cfg", stored), stored["architecture"]
            options = stored.get("model_args") or {}
        else:
            config, architecture, options = load_model_config_from_hf(place)
    except KeyError:
        raise InputError(f"{name} is not a timm model: its config.json names no architecture.") from None
    except Exception as error:  # hub clients raise errors of many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Could not fetch the config.json of {name} ({cause}). Check the name, or put that file and the "
            "weights in a folder and set backbone.name=local-dir:FOLDER."
        ) from error
    return Published(architecture, options, {key: config[key] for key in _INPUT if config.get(key)})
