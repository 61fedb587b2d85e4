"""Tunes the four core losses with the three core miners on frozen features of CUB and Cars.

    python scripts/study.py cub=CUB_200_2011 cars=cars196

Every pairing gets the same trials, steps and seeds. The tables go to runs/study/study.md. Run it again to
continue, or with a larger --trials or --seeds to add to what is there.
"""

import argparse
import sys
from pathlib import Path

from metriclab.cli.main import main as metriclab

# `auto` adds each loss as it is by default: the pair losses on all of a batch, the softmax with no miner.
METHODS = [
    "loss=contrastive,weighted_triplet,lmnn,normalized_softmax",
    "miner=auto,random,semi_hard,stochastic_class",
]
FEATURES = [
    "backbone=resnet18",
    "backbone.frozen=true",
    "head=linear",
    "data.image_size=128",
    "trainer.max_steps=300",
]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="+", metavar="NAME=ROOT", help="a data set and its folder")
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/study"))
    args = parser.parse_args()

    budget = [f"tune.{name}={getattr(args, name)}" for name in ("trials", "seeds", "workers")]
    for name, _, root in (item.partition("=") for item in args.data):
        data = [f"data={name}", f"data.root={root}", f"run_dir={args.output / name}"]
        if code := metriclab(["tune", "-m", *METHODS, *FEATURES, *budget, *data]):
            return code
    return metriclab(["report", str(args.output), "-o", str(args.output / "study.md")])


if __name__ == "__main__":
    sys.exit(main())
