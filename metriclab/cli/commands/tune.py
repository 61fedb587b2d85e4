"""Search a method's settings on validation, then train the best with several seeds and score test.

  metriclab tune loss=contrastive data=cub data.root=CUB_200_2011 backbone.frozen=true
  metriclab tune -m loss=contrastive,normalized_softmax tune.trials=30 tune.folds=3 tune.workers=2
  metriclab tune 'loss.margin=interval(0.1,0.3)' 'per_class=choice(2,4,8)' optimizer.lr=1e-3

The learning rate and the spaces of the loss and the miner are searched. A range replaces or adds to
them, and a plain value fixes its setting. The same command with the same run_dir continues a search.

The budget is tune.trials, tune.folds and tune.seeds; --cfg shows their values and the spaces.
"""

import argparse
import shlex

from metriclab.cli.experiments import add_experiment_arguments, require_typed_paths
from metriclab.cli.sweeps import print_configs, print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser, primary="tune")
    parser.add_argument("-m", "--multirun", action="store_true", help="tune each combination of the values")


def run(args: argparse.Namespace) -> int:
    from metriclab.experiments.sweeps.planning import check_first_job
    from metriclab.experiments.tuning.spaces import split_ranges

    require_typed_paths(args)
    overrides, ranges = split_ranges(args.overrides, args.multirun)
    check_first_job(overrides, args.config_dir, "tune")
    from metriclab.experiments.tuning.methods import plan_methods, run_tuning
    from metriclab.experiments.tuning.trials import as_words

    if args.cfg:
        print_configs(plan_methods(overrides, ranges, args.config_dir), args)
        return 0

    outcome, winners = run_tuning(args.overrides, args.config_dir, args.multirun)
    notes = [f"{best.name}: {as_words(best.values)}" for best in winners]
    if winners:
        file = winners[0].experiment
        if args.config_dir:
            reuse = f"To use them, copy the files in {file.parent} to {args.config_dir / 'experiment'}."
        else:
            command = ["metriclab", "train", "--config-dir", str(file.parents[1]), f"experiment={file.stem}"]
            reuse = f"To train with them: {shlex.join(command)}"
        notes = ["The best settings on validation:", *(f"  {note}" for note in notes), reuse]
    print_outcome(outcome, notes)
    return 0
