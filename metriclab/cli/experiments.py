"""What the commands that take Hydra overrides share."""

import argparse
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from metriclab.choices import config_groups

if TYPE_CHECKING:
    from metriclab.runs.folder import RunFolder


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="NAME=VALUE", help="a choice from below, or any setting"
    )
    parser.add_argument(
        "--config-dir", "-cd", type=Path, metavar="DIR", help="a folder of your own configs and classes"
    )
    parser.add_argument("--cfg", action="store_true", help="print every setting, and stop")
    parser.epilog = "choices:\n" + "\n".join(
        textwrap.fill(
            ", ".join(choices), 100, initial_indent=f"  {group + '=':<13}", subsequent_indent=" " * 15
        )
        for group, choices in config_groups().items()
    )


def print_run(folder: "RunFolder") -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    metrics = folder.metrics()
    rows = (
        {"untrained": metrics["baseline"], "this run": metrics["test"]}
        if metrics["test"]
        else {"this run": metrics["val"]}
    )
    if scores := rows["this run"]:
        names = [
            name
            for name, value in scores.items()
            if isinstance(value, float) and not name.startswith("precision@")
        ]
        titles = [
            name.replace("map", "MAP").replace("@r", "@R").replace("r_", "R-").replace("recall", "Recall")
            for name in names
        ]
        print(f"\n{'Test, in %' if metrics['test'] else 'Validation, in %':<16}", *titles, sep="  ")
        for label, row in rows.items():
            print(
                f"{label:<16}",
                *(f"{100 * row[name]:>{len(title)}.1f}" for name, title in zip(names, titles, strict=True)),
                sep="  ",
            )
    if metrics["kept"] == "baseline":
        print(
            "\nNo step beat the untrained backbone on validation, so that is the model kept. Try a lower optimizer.lr."
        )
    else:
        print(f"\nKept step {metrics['step']}, {'the best on validation' if metrics['val'] else 'the last'}.")
    print(f"Run folder: {folder.path}")
