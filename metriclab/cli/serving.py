"""What the commands that use a trained model share."""

import argparse
from collections.abc import Sequence

from metriclab.errors import listed


def add_hardware_arguments(parser: argparse.ArgumentParser, device: str = "auto") -> None:
    add = parser.add_argument
    add("--device", default=device, help=f"auto, cpu, or one such as cuda:0 (default: {device})")
    add("--precision", default="32", help="32 (default), bf16, 16, or auto for the fastest on this hardware")


def listing(heading: str, items: Sequence[str]) -> str:
    return "\n".join([heading, *map(printable, listed(items))])


def printable(text: str) -> str:
    """A user's path or label, with escapes for what would break a line or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
