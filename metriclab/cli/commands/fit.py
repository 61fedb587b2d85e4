"""Fit LMNN or an alternating forest to a table.

Prints the error on held-out rows beside that of the plain baseline.

  lmnn  learns a metric for k-nearest neighbours    (baseline: Euclidean distance)
  adf   alternating decision forest, for classes    (baseline: the forest without alternation)
  arf   alternating regression forest, for numbers  (baseline: the forest without alternation)

examples:
  metriclab fit lmnn letter.csv --target class --set n_passes=5
  metriclab fit arf concrete.csv --target strength --apply new.csv -o predicted.csv
"""

import argparse
import ast
import atexit
import gc
import json
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("method", choices=["lmnn", "adf", "arf"], help="see above")
    add("table", type=_path, metavar="TABLE", help="a CSV with a header, or an .npz file")
    for flag, text in {
        "--target": "the column to predict; arf takes several",
        "--features": "learn from this column (default: all but the target)",
        "--ignore": "leave this column out",
        "--text": "treat this column's cells as categories, exactly as typed",
        "--keep": "learn from this column although it looks like an id",
    }.items():
        add(flag, action="append", default=[], required=flag == "--target", metavar="COLUMN", help=text)
    add(
        "--set", action="append", default=[], type=_setting, metavar="NAME=VALUE", help="an estimator setting"
    )
    add("--standardize", action="store_true", help="scale columns to unit variance, for the baseline too")
    scoring = parser.add_mutually_exclusive_group().add_argument
    scoring(
        "--holdout", type=float, default=0.25, metavar="FRACTION", help="of rows to score on (default: 0.25)"
    )
    scoring("--test", type=_path, metavar="TABLE", help="score on this table instead")
    add("--seed", type=int, default=0, help="for the split and the model (default: 0)")
    add("--apply", type=_path, metavar="TABLE", help="fit on all rows, then transform or predict this table")
    add("-o", "--output", type=_path, metavar="FILE", help="the CSV or .npz file that --apply writes")
    add("--json", action="store_true", help="print {metric, error, baseline_error}")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value.capitalize())  # so that true, false and none count too
    except (SyntaxError, ValueError):
        return name, value


def run(args: argparse.Namespace) -> int:
    # scikit-learn and numba load many long-lived objects. Searching them for garbage, as they load and again
    # at exit, would take a third of the command's time.
    atexit.register(gc.freeze)
    gc.disable()
    try:
        return _fit(args)
    finally:
        gc.freeze()  # and back, which marks them as old, so that enabling starts no search
        gc.unfreeze()
        gc.enable()


def _fit(args: argparse.Namespace) -> int:
    from metriclab.experiments.tabular.job import FitJob, fit_table
    from metriclab.experiments.tabular.rows import Columns

    result = fit_table(
        FitJob(
            method=args.method,
            table=args.table,
            columns=Columns(args.target, args.features, args.ignore, args.text, args.keep),
            settings=dict(args.set),
            standardize=args.standardize,
            holdout=args.holdout,
            seed=args.seed,
            test=args.test,
            apply=args.apply,
            output=args.output,
        )
    )
    for note in result.notes:
        print(f"note: {note}", file=sys.stderr)
    if args.json:
        print(json.dumps({key: getattr(result, key) for key in ("metric", "error", "baseline_error")}))
        return 0
    title, style = ("RMSE", ".5g") if result.metric == "rmse" else ("Error", ".2%")
    print(f"{title} on {result.tested:,} held-out rows, after fitting on {result.trained:,}:")
    print(f"  {args.method:<9} {result.error:{style}}")
    print(f"  baseline  {result.baseline_error:{style}}  ({result.baseline})")
    if args.output:
        print(f"Wrote {args.output}")
    return 0
