"""The `metriclab` command: finds the subcommand, and turns expected failures into one line."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from metriclab import __version__
from metriclab.cache.leases import cache_lease
from metriclab.errors import InputError, RunError, unknown

# The modules of `metriclab.cli.commands`, in the order in which a user meets them.
COMMANDS = (
    "train",
    "check",
    "report",
    "tune",
    "evaluate",
    "embed",
    "index",
    "search",
    "export",
    "fit",
    "cache",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="metriclab",
        description="Train, evaluate and compare embeddings.",
        epilog="`metriclab COMMAND --help` has examples. `metriclab train` alone needs no data.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f"metriclab.cli.commands.{name}")
        text = command.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, parser=subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on standard error, escape what the encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:  # the process is ours, and collecting among torch's million objects would take seconds
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        return 130


def _run(words: list[str]) -> int:
    if not words or words[0] == "help":
        words = [*words[1:2], "--help"]
    if words[0] not in COMMANDS and not words[0].startswith("-"):
        raise unknown("command", words[0], COMMANDS)
    parser = build_parser()
    args, rest = parser.parse_known_args(words)
    if args.version:
        print("metriclab", __version__)
        return 0
    parser = getattr(args, "parser", parser)
    if hasattr(args, "overrides"):
        for flag in (word for word in rest if word.startswith("-")):
            advice = _as_override(flag, words[words.index(flag) + 1 :])
            parser.error(advice if hasattr(args, "cfg") else f"unrecognized arguments: {flag}")
        args.overrides += getattr(args, "after_cfg", []) + rest  # argparse ends a list at the first flag
    elif rest or not hasattr(args, "run"):
        parser.error(f"unrecognized arguments: {' '.join(rest or words)}")
    with cache_lease():
        return args.run(args)


def _as_override(flag: str, following: list[str]) -> str:
    """What to tell someone who typed `--batch-size 32`."""
    name, _, value = flag.lstrip("-").partition("=")
    if not value and following and "=" not in following[0] and not following[0].startswith("-"):
        value = following[0]
    example = f"{name.replace('-', '_')}={value}" if value else "batch_size=32"
    return f"there is no option {flag.partition('=')[0]}. Settings take no dashes, as in {example}"
