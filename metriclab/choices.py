"""Which config files there are to choose from. Light enough for `--help`."""

from pathlib import Path

from metriclab.errors import InputError

_PACKAGE = Path(__file__).parent
BUILT_IN = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def config_groups(config_dir: Path | None = None) -> dict[str, list[str]]:
    """Each group's choices, with those in the user's own folder."""
    if config_dir and not config_dir.is_dir():
        raise InputError(f"--config-dir: there is no folder {config_dir}.")
    groups: dict[str, list[str]] = {}
    for folder in (BUILT_IN, config_dir) if config_dir else (BUILT_IN,):
        for file in sorted(folder.glob("*/[!_.]*.yaml")):
            choices = groups.setdefault(file.parent.name, [])
            if file.stem in choices:
                raise InputError(
                    f"{file} has the name of a built-in config, and Hydra would ignore it. Rename it."
                )
            choices.append(file.stem)
    return groups
