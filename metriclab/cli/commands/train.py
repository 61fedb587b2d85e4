"""Train an embedding model, and score it on classes it has not seen.

  metriclab train
  metriclab train data=folder data.root=photos run_dir=runs/shop
  metriclab train data=cub data.root=CUB_200_2011 loss=contrastive optimizer.lr=3e-5

The same command with the same run_dir continues an unfinished run.
"""

import argparse

from metriclab.cli.experiments import add_experiment_arguments, print_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from metriclab.experiments.config import compose_config

    config = compose_config(args.overrides, args.config_dir)
    if args.cfg:
        import yaml

        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
        return 0

    from metriclab.experiments.run import run_experiment

    print_run(run_experiment(config))
    return 0
