"""Train an embedding model, and score it on classes it has not seen.

  metriclab train
  metriclab train data=folder data.root=photos run_dir=runs/shop time_limit=10m
  metriclab train data=cub data.root=CUB_200_2011 loss=contrastive optimizer.lr=3e-5
  metriclab train -m loss=contrastive,lmnn miner=random,semi_hard seed=0,1,2

The same command with the same run_dir continues an unfinished run or sweep.
"""

import argparse

from metriclab.cli.experiments import add_experiment_arguments, print_run, require_typed_paths
from metriclab.cli.sweeps import print_config, print_configs, print_outcome
from metriclab.experiments.planner import clock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of the values")


def run(args: argparse.Namespace) -> int:
    began = clock.now()  # a time limit covers the imports too
    from metriclab.experiments.config import compose_config
    from metriclab.experiments.sweeps.planning import check_first_job, defines_sweep, plan

    require_typed_paths(args)
    given = args.overrides, args.config_dir, args.config_name
    if args.multirun or defines_sweep(*given):
        if args.cfg:
            print_configs(plan(*given, lambda job, draft: draft.resolve()), args)
        else:
            check_first_job(*given)
            from metriclab.experiments.sweeps.grid import run_sweep

            print_outcome(run_sweep(*given))
        return 0

    config = compose_config(*given)
    if args.cfg:
        print_config(config, args)
    else:
        from metriclab.experiments.sections import check_plain_values

        check_plain_values(config)  # before torch, which takes seconds to import
        from metriclab.experiments.run import run_experiment

        print_run(run_experiment(config, began=began))
    return 0
