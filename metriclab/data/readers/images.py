"""Images for a trained model. They are read as its training data was, but need no labels."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError, validate_call

from metriclab.data.readers import cars, cub, inshop, market1501, sop
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.folder import read_folder
from metriclab.data.samples import Samples
from metriclab.data.table_files import names_in
from metriclab.errors import InputError, unknown
from metriclab.paths import IMAGE_SUFFIXES, require_images

Settings = dict[str, Any]  # arguments of the readers, under their names in a config's `data`

READERS: dict[str, Callable[..., Samples]] = {
    "folder": read_folder,
    "csv": read_csv,
    "cub": cub.read_cub,
    "cars": cars.read_cars,
    "sop": sop.read_sop,
    "inshop": inshop.read_inshop,
    "market1501": market1501.read_market1501,
}
_BENCHMARK_FILES = {
    "cub": (cub.LABELS,),
    "cars": ("cars_train", "car_ims", "anno_train.csv"),
    "sop": ("Ebay_train.txt",),
    "inshop": (inshop.LIST, f"Eval/{inshop.LIST}"),
    "market1501": market1501.MARKERS,
}


def settings_for(reader: Callable[..., Samples], data: Settings) -> Settings:
    """Those of the settings in `data` that `reader` takes."""
    parameters = inspect.signature(reader).parameters
    return {key: value for key, value in data.items() if key in parameters}


def reader_settings(data: Settings) -> Settings:
    """Those of a run's `data` settings that also say how to read other images. `_target_` is never one."""
    names = {name for reader in READERS.values() for name in settings_for(reader, data)}
    names = (names | {"set_aside", "detect_catch_all"}) - {"root", "image_root", "download", "require_labels"}
    return {key: value for key, value in data.items() if key in names}


def kind_of(path: Path) -> str:
    """The one of `READERS` for `path`. A benchmark's folder is known by its own files."""
    if not path.is_dir():
        return "csv"
    found = (kind for kind, names in _BENCHMARK_FILES.items() if any((path / n).exists() for n in names))
    return next(found, "folder")


def read_images(
    path: str | Path, remembered: Settings | None = None, data: str | None = None, **settings: Any
) -> Samples:
    """Every image in a folder, a CSV or a benchmark, or a single image. Those without a label have "".

    Args:
        path: The folder or file.
        remembered: A run's `reader_settings`, which count where they apply.
        data: One of `READERS`, if not `kind_of(path)`.
        **settings: For the reader, as in training.
    """
    path = Path(path).expanduser() if settings.get("download") else require_images(path)
    if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir():
        return Samples(np.array([path.name]), np.array([""]), path.parent.resolve())
    if (kind := data or kind_of(path)) not in READERS:
        raise unknown("data", kind, READERS)
    usual = settings_for(READERS[kind], (remembered or {}) | {"require_labels": False})
    usual = _present(usual, path) if kind == "csv" else usual
    try:
        return call_reader(READERS[kind], usual | settings | {"root": path})
    except InputError as error:
        if data or kind not in _BENCHMARK_FILES:
            raise
        raise InputError(f"{error} If {path} is not data={kind}, add data=folder.") from None


def call_reader(reader: Callable[..., Samples], settings: Settings) -> Samples:
    """What `reader` gives for `settings`, once their names and types are checked."""
    try:
        return validate_call(config={"arbitrary_types_allowed": True})(reader)(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"data.{first['loc'][0]}={first['input']}: {first['msg']}.") from None


def _present(settings: Settings, path: Path) -> Settings:
    """`settings` without the names of columns that this CSV lacks, for which the usual names then serve."""
    names = {
        key: [value] if isinstance(value, str) else value or []
        for key, value in settings.items()
        if key.endswith(("_column", "_columns"))
    }
    found = names_in(path, [name for each in names.values() for name in each]) if names else set()
    return {key: value for key, value in settings.items() if found.issuperset(names.get(key, ()))}
