"""Read every image of a data set, and say whether training can start.

  metriclab check data=folder data.root=photos

Reports broken and missing files, duplicates across labels or splits, and class sizes. Exits with 0 if
`metriclab train` would start with the same overrides, and with 2 if not.
"""

import argparse

from metriclab.cli.experiments import add_experiment_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from metriclab.experiments.config import compose_config
    from metriclab.experiments.dataset import describe
    from metriclab.experiments.recipe import Recipe

    recipe = Recipe(compose_config(args.overrides, args.config_dir))
    check, _ = recipe.read()
    print(*check.lines(), sep="\n")
    check.require_usable()
    print(*describe(recipe.data.split(check.samples)), "Training can start.", sep="\n")
    return 0
