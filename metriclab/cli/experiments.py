"""What the commands that take Hydra overrides share."""

import argparse
import os
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metriclab.choices import config_groups
from metriclab.paths import require_data, require_run

if TYPE_CHECKING:
    from metriclab.runs.folder import RunFolder

_SETTINGS = """\
  data.root=PATH  data.image_size=224  batch_size=64  optimizer.lr=1e-4  trainer.max_steps=1000
  backbone.frozen=true  trainer.devices=2  trainer.precision=bf16  seed=1  run_dir=PATH
"""


class _Cfg(argparse.Action):
    """`--cfg` may stand alone, and then what follows it is an override."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, *_: Any) -> None:
        args.cfg, args.after_cfg = (value, []) if value in ("job", "hydra", "all") else ("job", [value])


def add_experiment_arguments(parser: argparse.ArgumentParser, primary: str = "train") -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="NAME=VALUE", help="a choice from below, or any setting")
    names = "--config-dir", "-cd", "--config-path", "-cp"
    add(*names, type=Path, metavar="DIR", help="a folder of your own configs and classes")
    if primary == "train":
        add("--config-name", "-cn", metavar="NAME", help="a file in that folder, in place of train.yaml")
    add("--cfg", "-c", nargs="?", const="job", action=_Cfg, metavar="job|hydra|all", help="print settings")
    add("--package", "-p", metavar="GROUP", help="print only this part with --cfg")
    add("--resolve", action="store_true", help="as in Hydra; --cfg always fills interpolations in")
    parser.set_defaults(config_name=primary)
    groups = [f"  {group + '=':<13}{', '.join(choices)}" for group, choices in config_groups().items()]
    choices = "\n".join(textwrap.fill(line, 100, subsequent_indent=" " * 15) for line in groups)
    parser.epilog = f"common settings:\n{_SETTINGS}\nchoices:\n{choices}"


def require_typed_paths(args: argparse.Namespace) -> None:
    """Check the paths among the overrides before torch loads, unless a job or reader may look elsewhere."""
    from metriclab.experiments.overrides import literal_path
    from metriclab.runs.config import key_of

    typed = {key_of(item): literal_path(item) or item.partition("=")[2] for item in args.overrides}
    if args.cfg or args.config_dir or typed.keys() & {"hydra/launcher", "data._target_"}:
        return
    if typed.get("init_from", "null") != "null":
        require_run(typed["init_from"])
    if typed.get("data.root", "null") != "null" and "data.download" not in typed:
        require_data(typed["data.root"], typed.get("data"))


def print_run(folder: "RunFolder") -> None:
    from metriclab.console import say

    if os.environ.get("RANK", "0") != "0":
        return
    metrics = folder.metrics()
    baseline = metrics["baseline_is"]
    if metrics["test"]:
        _print_scores("Test", {baseline: metrics["baseline"], "this run": metrics["test"]})
        if metrics.get("ci95"):
            _print_intervals(metrics)
    elif metrics["val"]:
        _print_scores("Validation", {"this run": metrics["val"]})
    if metrics["test"] and metrics["test_classes_seen"]:
        print("This is no score on unseen classes: some test classes were, or may have been, trained on.")
    if metrics["step"]:
        kept = f"step {metrics['step']}, {'the best on validation' if metrics['val'] else 'the last'}."
    else:
        kept = f"the {baseline} backbone." if metrics["kept"] == "baseline" else "the head as it was fitted."
        if folder.config()["trainer"]["max_steps"]:
            advice = "." if metrics["val"]["map@r"] > 0.99 else ": try a lower optimizer.lr."
            kept += f" No step of training beat it on validation{advice}"
    print(f"\nKept {kept}\nRun folder: {folder.path}")
    run = shlex.quote(str(folder.path))
    say(f"\nNext: `metriclab report {run}` shows the results, and `metriclab index --help` how to search.")


def _print_intervals(metrics: dict[str, Any]) -> None:
    from metriclab.reports.intervals import Estimate
    from metriclab.reports.naming import headline_metrics, metric_name

    test, margins = metrics["test"], metrics["ci95"]
    print(f"\nWith 95% intervals over the {margins['classes']:,} test classes:")
    for key in headline_metrics(test) + ["map"] * ("map" in margins["test"]):
        line = f"{metric_name(key):<10}{100 * test[key]:5.1f} ± {100 * margins['test'][key]:.1f}"
        if metrics["kept"] != "baseline":
            gain = Estimate(test[key] - metrics["baseline"][key], margins["gain"][key])
            change = f"{100 * gain.mean:+.1f} ± {100 * margins['gain'][key]:.1f}"
            line += f", {change} from {metrics['baseline_is']}: {gain.verdict}"
        print(line)


def _print_scores(part: str, rows: dict[str, dict]) -> None:
    from metriclab.reports.naming import metric_name

    shown = (name for name, value in rows["this run"].items() if isinstance(value, float))
    titles = {name: metric_name(name) for name in shown if not name.startswith("precision@")}
    print(f"\n{part + ', in %':<16}", *titles.values(), sep="  ")
    for label, scores in rows.items():
        cells = (f"{100 * scores[name]:>{len(title)}.1f}" for name, title in titles.items())
        print(f"{label:<16}", *cells, sep="  ")
