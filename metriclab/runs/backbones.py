"""Which names stand for a model. Light enough to refuse a wrong path at once."""

import re
from pathlib import Path

from metriclab.choices import BUILT_IN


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
