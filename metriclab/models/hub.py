"""timm models that are published in a Hugging Face repository or a folder, with a config.json."""

import json
from pathlib import Path
from typing import Any

from metriclab.errors import InputError, first_line

_INPUT = ("input_size", "crop_pct", "interpolation", "mean", "std")


def is_hub_name(name: str) -> bool:
    """Whether `name` is a location, such as `hf-hub:owner/model`, and not a name in a library's registry."""
    return name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))


def read_hub_config(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """timm's name for the architecture, its options, and the input that the weights were trained on."""
    from timm.models import load_model_config_from_hf

    source, _, location = name.partition(":")
    try:
        if source == "local-dir":
            stored = json.loads(Path(location, "config.json").read_bytes())
            config, architecture = stored.get("pretrained_cfg", stored), stored["architecture"]
            options = stored.get("model_args") or {}
        else:
            config, architecture, options = load_model_config_from_hf(location)
    except KeyError:
        raise InputError(f"{name} is not a timm model: its config.json names no architecture.") from None
    except Exception as error:  # hub clients raise errors of many kinds
        cause = first_line(error)
        raise InputError(
            f"Could not fetch the config.json of {name} ({cause}). Check the name, or put that file and the "
            "weights in a folder and set backbone.name=local-dir:FOLDER."
        ) from error
    return architecture, options, {key: config[key] for key in _INPUT if config.get(key)}
