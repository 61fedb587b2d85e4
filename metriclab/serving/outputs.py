"""Where results may be written."""

import os
from collections.abc import Iterable
from pathlib import Path

from metriclab.errors import InputError


def output_file(path: str | Path, *suffixes: str, inputs: Iterable[str | Path] = ()) -> Path:
    """`path`, checked before the work that leads to it."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"The name of the output, {path}, must end in {' or '.join(suffixes)}.")
    path = path.resolve()  # a link stays a link
    if any(path == Path(given).expanduser().resolve() for given in inputs):
        raise InputError(f"{path} is an input. Choose another name for the output.")
    for file in filter(Path.is_file, path.parents):
        raise InputError(f"{file} is a file, so nothing can be written inside it. Choose another folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write to {path.parent}. Choose another folder.")
    return path
