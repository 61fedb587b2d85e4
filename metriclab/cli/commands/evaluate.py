"""Score embeddings: Recall@K, Precision@K, R-precision and MAP@R.

VECTORS is an .npz file with `embeddings` (rows × dimensions) and `labels`. Each row searches all the
others, or the rows of --gallery. If the file has `groups`, rows of one group never match each other.

Given RUN and IMAGES, it embeds every labelled photo with the run's model and scores them all, whatever
split they are in. Only then do --skip-broken, --device and --precision apply.

examples:
  metriclab evaluate runs/shop new-photos
  metriclab evaluate test.npz --ks 1 10 100 --bootstrap
  metriclab evaluate queries.npz --gallery shop.npz --extras map mrr --per-class classes.csv
"""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metriclab.cli.paths import require_images, require_model
from metriclab.cli.serving import add_hardware_arguments, listing
from metriclab.errors import InputError
from metriclab.outputs import Kind, output_file
from metriclab.spreadsheets import write_csv

if TYPE_CHECKING:
    from metriclab.data.samples import Samples

_SETTINGS = ("ks", "metric", "extras", "fars", "bootstrap", "route", "seed")
_PER_CLASS = Kind("a table from --per-class", rb'\A"label","queries","skipped",')
_PER_QUERY = Kind("a table from --per-query", rb'\A"label","row","relevant",')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="VECTORS|RUN", help="an .npz file, or a finished run's folder")
    add("images", type=Path, nargs="?", metavar="IMAGES", help="for a RUN: a folder or a CSV")
    add("--gallery", type=Path, metavar="VECTORS|IMAGES", help="what the rows search, in place of each other")
    add("-k", "--ks", nargs="+", type=int, metavar="K", help="for Recall and Precision (default: 1 2 4 8)")
    add("--metric", help="cosine (default) or euclidean")
    add("--extras", nargs="+", metavar="NAME", help="costlier scores: map, mrr, nmi, knn, forest")
    add("--fars", nargs="+", type=float, metavar="RATE", help="true-accept rates at these false-accept rates")
    add(
        "--bootstrap", nargs="?", type=int, const=1000, metavar="N", help="95%% intervals (N: 1000 resamples)"
    )
    add("--ignore-groups", action="store_true", help="let rows of one group match each other")
    add("--route", help="auto (default), faiss, tiled, dense or gpu; all give the same scores")
    add("--seed", type=int, help="for the bootstrap, nmi, knn and forest (default: 0)")
    add("--per-class", type=Path, metavar="CSV", help="write each label's scores")
    add("--per-query", type=Path, metavar="CSV", help="write each query's scores")
    add("--json", action="store_true", help="print the scores as one JSON document")
    add("--skip-broken", action="store_true", help="leave out images that cannot be read, and name them")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from metriclab.evaluation import Evaluator

    evaluator = Evaluator(
        **{name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    )
    inputs = [args.source, args.images, args.gallery]
    per_class = args.per_class and output_file(args.per_class, _PER_CLASS, inputs)
    per_query = args.per_query and output_file(args.per_query, _PER_QUERY, inputs)
    if per_class and per_class == per_query:
        raise InputError(f"{args.per_query} is the other output too. Give each its own file.")
    queries, *gallery = _embed(args) if args.images else _read(args)
    data = _arguments(queries, ("embeddings", "labels", "groups"), args.ignore_groups)
    if gallery:
        data |= _arguments(gallery[0], ("gallery", "gallery_labels", "gallery_groups"), args.ignore_groups)
    summary, scores = evaluator.detailed(**data)

    if per_class:
        _write(per_class, scores.per_class())
    if per_query:
        records = zip(queries.paths.tolist(), scores.per_query(), strict=True)
        _write(per_query, [record | {"path": path} for path, record in records])
    print(json.dumps(summary) if args.json else _table(summary))
    return 0


def _read(args: argparse.Namespace) -> list["Samples"]:
    from metriclab.data.readers.vectors import read_vectors

    if args.source.expanduser().is_dir():
        raise InputError(f"{args.source} is a folder. Give an .npz file, or a run and then its IMAGES.")
    parts = [read_vectors(path, keep_float64=True) for path in (args.source, args.gallery) if path]
    for note in (note for part in parts for note in part.notes):
        print(note, file=sys.stderr)
    return parts


def _embed(args: argparse.Namespace) -> list["Samples"]:
    if args.source.suffix.lower() == ".npz":
        raise InputError(
            f"{args.source} is embedded already. To search other vectors, name them with --gallery."
        )
    require_model(args.source)
    for path in filter(None, (args.images, args.gallery)):
        require_images(path)

    from metriclab.console import say
    from metriclab.data.samples import Samples
    from metriclab.serving import load

    model, embedded = load(args.source, args.device, args.precision), []
    sources = [(path, model.read(path)) for path in (args.images, args.gallery) if path]
    for path, samples in sources:
        if (loose := samples.labels == "").all():
            raise InputError(f"The images in {path} have no labels. Use class folders, or a `label` column.")
        if loose.any():
            say(f"Passed over {loose.sum():,} image(s) with no label in {path}.")
    for _, samples in sources:
        found = model.embed_collection(samples.take(samples.labels != ""), args.skip_broken)
        if found.skipped:
            say(listing(f"Skipped {len(found.skipped):,}:", found.skipped))
        embedded.append(
            Samples(found.paths, found.labels, Path(), groups=found.groups, vectors=found.vectors)
        )
    return embedded


def _arguments(samples: "Samples", names: tuple[str, ...], ignore_groups: bool) -> dict[str, Any]:
    groups = None if ignore_groups else samples.groups
    return dict(zip(names, (samples.vectors, samples.labels, groups), strict=True))


def _write(path: Path, records: list[dict[str, Any]]) -> None:
    write_csv(path, list(records[0]), (record.values() for record in records))


def _table(summary: dict[str, Any]) -> str:
    scores = {name: value for name, value in summary.items() if isinstance(value, float)}
    intervals, width = summary.get("intervals", {}), max(map(len, scores))
    lines = [f"{'':{width}}  {'score':>7}  {'95% interval':>17}"] if intervals else []
    for name, value in scores.items():
        interval = "  {:7.2%} to {:.2%}".format(*intervals[name]) if name in intervals else ""
        lines.append(f"{name:{width}}  {value:7.2%}{interval}")
    skipped = f"; skipped, with no right answer to find: {summary['skipped']:,}" if summary["skipped"] else ""
    return "\n".join([*lines, f"Queries scored: {summary['queries']:,}{skipped}"])
