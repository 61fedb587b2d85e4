"""Read every image of a data set, and say whether training can start.

  metriclab check data=folder data.root=photos

Reports broken and missing files, copies of a picture, catch-all labels and class sizes. Exits with 0 if
`metriclab train` would start with the same overrides, and with 2 if not.
"""

import argparse

from metriclab.cli.experiments import add_experiment_arguments, require_typed_paths
from metriclab.cli.sweeps import print_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from metriclab.experiments.config import compose_config

    require_typed_paths(args)
    config = compose_config(args.overrides, args.config_dir, args.config_name)
    if args.cfg:
        print_config(config, args)
        return 0

    from metriclab.experiments.dataset import describe, read
    from metriclab.experiments.experiment import build_experiment
    from metriclab.experiments.settings import Settings

    settings = Settings.of(config)
    source = read(settings)
    print(*source.check.lines(), sep="\n")
    experiment = build_experiment(settings, source, download=False)
    print(*describe(experiment.data.splits), "Training can start.", sep="\n")
    return 0
