"""What the commands that use a trained model share."""

import argparse
import sys
from collections.abc import Sequence

from metriclab.errors import listed

RUN = "a finished run's folder, an index, or a backbone's name such as dinov2_small"
_FOR_FOLDERS = ("joblib", "onnx", "pyarrow", "scipy", "yaml")


def add_hardware_arguments(parser: argparse.ArgumentParser, device: str = "auto") -> None:
    add = parser.add_argument
    add("--device", default=device, help=f"auto, cpu, or one such as cuda:0 (default: {device})")
    add("--precision", help="32 (default), int8, bf16, 16, or auto for 16 bits where the hardware has them")


def search_only() -> int:
    """The `metriclab` command of metriclab-search, which names what to install when something is missing."""
    from metriclab.cli.main import main

    try:
        return main()
    except ModuleNotFoundError as error:
        name = str(error.name).partition(".")[0]
        package = "'metriclab-search[folders]'" if name in _FOR_FOLDERS else "metriclab, the full package"
        print(f"error: This needs {name}, which a search does not. Install {package}.", file=sys.stderr)
        return 2


def listing(heading: str, items: Sequence[str]) -> str:
    return "\n".join([heading, *map(printable, listed(items))])


def printable(text: str) -> str:
    """A user's path or label, with escapes for what would break a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
