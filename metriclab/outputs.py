"""The one rule for outputs: replace only a file of the same kind, never an input, and never a run's own."""

import os
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from metriclab.errors import InputError

# The names that belong to a run, a sweep and a study, whether or not they have been written yet.
_RESERVED = {
    "run.json": (
        r"(run|metrics|model|pictures|split)\.json|(val|test|gallery|split)\.npz|"
        r"config\.yaml|curves\.csv|last\.ckpt|model\.safetensors|graph\.(onnx|weights|float32|int8)"
    ),
    "sweep.json": r"sweep\.json",
    "optuna.log": r"optuna\.log|trials\.csv",
}
_END = 2**14  # bytes that are read at each end of a file


@dataclass(frozen=True)
class Kind:
    """A kind of file that a command writes.

    Args:
        name: What a message calls one, such as "a report".
        signature: A pattern that is found at the two ends of such a file, and of no other. For an .npz
            file it is matched against the names of the arrays, with spaces between them.
        suffixes: Those that its name may end in, if that matters.
    """

    name: str
    signature: bytes
    suffixes: tuple[str, ...] = ()


def output_file(path: str | Path, kind: Kind, inputs: Iterable[str | Path | None] = ()) -> Path:
    """Where to write `path`, if that loses nothing. Call it before the work that leads to the file."""
    given = Path(path).expanduser()
    if given.is_dir():
        raise InputError(f"{given} is a folder. Name a file to write.")
    if kind.suffixes and given.suffix.lower() not in kind.suffixes:
        raise InputError(f"The name of the output, {given}, must end in {' or '.join(kind.suffixes)}.")
    target = given.resolve()  # a link stays a link
    for marker, names in _RESERVED.items():
        if re.fullmatch(names, target.name, re.IGNORECASE) and (target.parent / marker).exists():
            raise InputError(f"{given} is one of a run's or sweep's own files. Choose another name.")
    if target.exists():
        if any(is_same_file(target, other) for other in inputs if other):
            raise InputError(f"{given} is an input. Choose another name for the output.")
        if not target.is_file() or (target.stat().st_size and not re.search(kind.signature, _ends(target))):
            raise InputError(
                f"{given} exists and is not {kind.name}, so it was left as it is. "
                "Choose another name, or delete it first."
            )
    for file in filter(Path.is_file, target.parents):
        raise InputError(f"{file} is a file, so nothing can be written inside it. Choose another folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write to {target.parent}. Choose another folder.")
    return target


def is_same_file(first: str | Path, second: str | Path) -> bool:
    """Whether both exist and are one file, by whatever links or spellings."""
    try:
        return Path(first).expanduser().samefile(Path(second).expanduser())
    except (OSError, ValueError, RuntimeError):
        return False


def _ends(path: Path) -> bytes:
    with path.open("rb") as file:
        if path.suffix.lower() == ".npz" and zipfile.is_zipfile(file):
            try:
                return " ".join(Path(name).stem for name in zipfile.ZipFile(file).namelist()).encode()
            except zipfile.BadZipFile:
                return b""
        file.seek(0)
        start = file.read(_END)
        file.seek(max(path.stat().st_size - _END, len(start)))
        return start + file.read()
