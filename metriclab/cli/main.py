"""The `metriclab` command: finds the subcommand, and turns expected failures into one line."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from metriclab.errors import InputError, RunError

# The modules of `metriclab.cli.commands`, in the order in which a user meets them.
COMMANDS = ("train", "check", "report", "tune", "evaluate", "embed", "index", "search", "export", "fit")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="metriclab", description="Train, evaluate and compare embeddings.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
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
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if hasattr(args, "overrides") and not any(word.startswith("-") for word in rest):
        args.overrides += rest  # argparse ends a list at the first flag
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return args.run(args)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        return 130
