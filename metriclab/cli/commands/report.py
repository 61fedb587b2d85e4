"""Compare many runs in a table, or show one run as a web page.

  metriclab report runs/losses
  metriclab report runs/losses runs/miners --metrics recall@1 recall@10 nmi -o table.tex
  metriclab report runs/birds

Runs that differ only in their seed make one row, with a 95% interval and a paired difference from the best
row. Runs whose data or splits differ are never ranked together, and also stand side by side in one table.

One run gives a self-contained page, by default report.html in its folder: scores, curves, a map of the
embeddings, the most confused classes, and the best and worst queries with their neighbours.
"""

import argparse
from pathlib import Path

from metriclab.errors import InputError
from metriclab.outputs import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="RUN_OR_SWEEP", help="a run, or a folder with runs below it"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="also write a .html, .md, .csv, .tex or .txt file"
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        type=str.lower,
        metavar="SCORE",
        help="the scores to show, such as recall@10, map or nmi; computed if a run lacks them",
    )


def run(args: argparse.Namespace) -> int:
    from metriclab.reports import files
    from metriclab.reports.comparison import compare
    from metriclab.reports.tables import as_text
    from metriclab.runs.folder import RunFolder

    paths, output = [path.expanduser() for path in args.paths], args.output and args.output.expanduser()
    if output:
        output_file(output, files.REPORT)
    metrics = list(dict.fromkeys(args.metrics))
    comparison = compare(paths, metrics)
    one_run = len({path.resolve() for path in paths}) == 1 and RunFolder(paths[0]).started
    if one_run and (not output or output.suffix.lower() in files.PAGES):
        output = output or paths[0] / "report.html"
        files.write_run_page(paths[0], output, metrics)
    elif not comparison.tables:
        print(as_text(comparison))
        raise InputError("None of these runs has scores to compare yet.")
    elif output:
        files.write_comparison(comparison, output)
    print(as_text(comparison))
    if output:
        print(f"\nWrote {output}")
    return 0
