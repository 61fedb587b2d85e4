"""Score embeddings: Recall@K, Precision@K, R-precision and MAP@R.

VECTORS is an .npz file with `embeddings` (rows × dimensions) and `labels`. Each row searches all the
others, or the rows of --gallery. If the file has `groups`, rows of one group never match each other.
If it has `cameras`, nor do rows of one label and camera. A file with `distances` in place of `embeddings`
is scored as it is: square, or queries × gallery rows with `gallery_labels`.

Given RUN and IMAGES, it reads the photos as the run did, embeds those with a label, and scores them all.
Of a benchmark, or with data=KIND, it scores the test part if the data has one. Only with a RUN do
--skip-broken, --device and --precision apply.

examples:
  metriclab evaluate runs/shop new-photos
  metriclab evaluate runs/shop data=cars data.root=cars196
  metriclab evaluate test.npz --ks 1 10 100 --bootstrap
  metriclab evaluate queries.npz --gallery shop.npz --extras map mrr --per-class classes.csv
  metriclab evaluate runs/people data=market1501 data.root=Market-1501 --rerank k_reciprocal
"""

import argparse
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metriclab.cli.serving import add_hardware_arguments, listing, printable
from metriclab.cli.sources import Source, add_source_arguments
from metriclab.errors import InputError
from metriclab.outputs import Kind, output_file
from metriclab.paths import is_npz, require_images
from metriclab.spreadsheets import write_csv

if TYPE_CHECKING:
    from metriclab.data.samples import Samples

_SETTINGS = ("ks", "metric", "extras", "fars", "bootstrap", "route", "seed", "rerank")
_RERANKING = {
    "k1": (int, "k_reciprocal: the neighbours that may be reciprocal (default: 20)"),
    "k2": (int, "k_reciprocal: the neighbours whose codes are averaged (default: 6)"),
    "lambda_value": (float, "k_reciprocal: the weight of the original distance (default: 0.3)"),
    "qe_k": (int, "query_expansion: the neighbours averaged with each row (default: 10)"),
    "qe_alpha": (float, "query_expansion: the power of their similarity (default: 3)"),
}
_PER_CLASS = Kind("a table from --per-class", rb'\A"label","queries","skipped",')
_PER_QUERY = Kind("a table from --per-query", rb'\A"label","row","relevant",')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="VECTORS|RUN", help="an .npz file, or a finished run's folder")
    add_source_arguments(parser, "for a RUN: a folder or a CSV")
    add("--gallery", type=Path, metavar="VECTORS|IMAGES", help="what the rows search, in place of each other")
    add("-k", "--ks", nargs="+", type=int, metavar="K", help="for Recall and Precision (default: 1 2 4 8)")
    add("--metric", help="cosine (default), euclidean or precomputed")
    add("--extras", nargs="+", metavar="NAME", help="costlier scores: map, mrr, nmi, knn, forest")
    add("--fars", nargs="+", type=float, metavar="RATE", help="true-accept rates at these false-accept rates")
    add(
        "--bootstrap", nargs="?", type=int, const=1000, metavar="N", help="95%% intervals (N: 1000 resamples)"
    )
    add("--ignore-groups", action="store_true", help="let rows of one group match each other")
    add("--ignore-cameras", action="store_true", help="let rows of one label and camera match each other")
    add("--junk", nargs="*", metavar="LABEL", help="labels to leave out (default, with cameras: -1 and junk)")
    add("--distractors", nargs="*", metavar="LABEL", help="labels that are wrong answers, and never queries")
    add("--rerank", metavar="METHOD", help="add the scores after k_reciprocal or query_expansion")
    for name, (kind, text) in _RERANKING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=text)
    add("--route", help="auto (default), faiss, tiled, dense or gpu; all give the same scores")
    add("--seed", type=int, help="for the bootstrap, nmi, knn and forest (default: 0)")
    add("--per-class", type=Path, metavar="CSV", help="write each label's scores")
    add("--per-query", type=Path, metavar="CSV", help="write each query's scores")
    add("--json", action="store_true", help="print the scores as one JSON document")
    add("--skip-broken", action="store_true", help="leave out images that cannot be read, and name them")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from metriclab.evaluation import Evaluator

    typed = {name: value for name in (*_SETTINGS, *_RERANKING) if (value := getattr(args, name)) is not None}
    Evaluator(**typed)  # refuses a wrong setting before any work
    if args.overrides and is_npz(args.source):
        raise InputError(
            f"{args.source} is embedded already. To search other vectors, name them with --gallery."
        )
    images = Source.of(args)
    inputs = [args.source, images.root if images else None, args.gallery]
    per_class = args.per_class and output_file(args.per_class, _PER_CLASS, inputs)
    per_query = args.per_query and output_file(args.per_query, _PER_QUERY, inputs)
    if per_class and per_class == per_query:
        raise InputError(f"{args.per_query} is the other output too. Give each its own file.")
    data, settings = _embed(args, images) if images else _read(args)
    paths = data.pop("paths", range(len(data["labels"])))
    # For photos, the groups that are left keep copies apart.
    ignored = ("groups",) * (args.ignore_groups and not images) + ("cameras",) * args.ignore_cameras
    data = {name: values for name, values in data.items() if not name.endswith(ignored)}
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        evaluator = Evaluator(**settings | typed)
        summary, scores = evaluator.detailed(**data, junk=args.junk, distractors=args.distractors)
    for note in notes:
        print(note.message, file=sys.stderr)

    if per_class:
        _write(per_class, scores.per_class())
    if per_query:
        records = zip(paths, scores.per_query(), strict=True)
        _write(per_query, [record | {"path": str(path)} for path, record in records])
    print(json.dumps(summary) if args.json else _table(summary))
    return 0


def _read(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data for the evaluator, and the settings that they call for."""
    from metriclab.data.npz import keys_of
    from metriclab.data.readers.distances import read_distances
    from metriclab.data.readers.vectors import read_vectors

    for path in (path for path in (args.source, args.gallery) if path and path.expanduser().is_dir()):
        raise InputError(f"{path} is a folder. Give an .npz file, or a run and then its IMAGES.")
    only_distances = {"distances", "embeddings"} & set(keys_of(args.source)) == {"distances"}
    if args.metric == "precomputed" or (only_distances and not args.metric):
        if args.gallery:
            raise InputError(f"Distances take no --gallery. Save `gallery_labels` in {args.source} itself.")
        return read_distances(args.source), {"metric": "precomputed"}
    parts = [read_vectors(path, keep_float64=True) for path in (args.source, args.gallery) if path]
    for note in (note for part in parts for note in part.notes):
        print(note, file=sys.stderr)
    return _arguments(*parts), {}


def _embed(args: argparse.Namespace, images: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    if args.metric == "precomputed":
        raise InputError("A run gives embeddings, not distances. Leave out --metric precomputed.")
    if args.gallery:
        require_images(args.gallery)

    import numpy as np

    from metriclab.console import say
    from metriclab.data.samples import Samples
    from metriclab.serving import load, scoring

    model = load(args.source, args.device, args.precision)
    parts = [_labelled(images.read(model, scored=True), images.root)]
    if args.gallery:
        parts.append(_labelled(images.read(model, args.gallery, scored=True), args.gallery))
    elif images.kind or parts[0].benchmark:
        parts = scoring.scored_parts(parts[0])
    if not args.ignore_cameras and len({part.cameras is None for part in parts}) > 1:
        raise InputError("Only the queries or only the gallery has cameras. Give both, or --ignore-cameras.")
    samples = scoring.concatenate(parts)
    if model.data_settings.get("detect_catch_all", True):
        samples = scoring.without_catch_alls(samples, [*(args.junk or ()), *(args.distractors or ())])
    if args.ignore_groups:
        samples = replace(samples, groups=None)
    found = model.embed_collection(samples, args.skip_broken or images.skips_broken)
    if found.skipped:
        say(listing(f"Skipped {len(found.skipped):,}:", found.skipped))
    queries = samples.take(np.asarray(samples.splits) == "query")
    scored = f"Scoring {len(queries):,} queries in {scoring.describe_classes(queries.labels)}."
    for note in (
        *samples.notes,
        scored,
        *scoring.seen_note(model.stored.lineage, samples),
        *model.stored.caveats,
    ):
        say(printable(note))
    rows = Samples(
        found.paths, found.labels, Path(), groups=found.groups, cameras=found.cameras, vectors=found.vectors
    )
    sides = [rows.take(np.asarray(found.splits) == name) for name in ("query", "gallery")[: len(parts)]]
    return _arguments(*sides), {"ks": ks} if (ks := samples.benchmark and samples.benchmark.ks) else {}


def _labelled(samples: "Samples", path: str | Path | None) -> "Samples":
    if (loose := samples.labels == "").all():
        raise InputError(f"The images in {path} have no labels. Use class folders, or a `label` column.")
    if loose.any():
        print(f"Passed over {loose.sum():,} image(s) with no label in {path}.", file=sys.stderr)
    return samples.take(~loose)


def _arguments(queries: "Samples", gallery: "Samples | None" = None) -> dict[str, Any]:
    from metriclab.data.samples import protocol_of

    data = {"embeddings": queries.vectors, "paths": queries.paths} | protocol_of(queries, gallery)
    return data if gallery is None else data | {"gallery": gallery.vectors}


def _write(path: Path, records: list[dict[str, Any]]) -> None:
    write_csv(path, list(records[0]), (record.values() for record in records))


def _table(summary: dict[str, Any]) -> str:
    names = [name for name, value in summary.items() if isinstance(value, float) and "reranked_" not in name]
    intervals, width = summary.get("intervals", {}), max(map(len, names))
    titles = {"": "score"} | ({"reranked_": "re-ranked"} if "reranked_map@r" in summary else {})

    def cell(title: str, key: str) -> str:
        interval = "  {:7.2%} to {:<7.2%}".format(*intervals[key]) if key in intervals else ""
        return f"  {summary[key]:{max(len(title), 7)}.2%}{interval}" if key in summary else ""

    heading = "".join(
        f"  {title:>7}" + f"  {'95% interval':>17} " * bool(intervals) for title in titles.values()
    )
    lines = [f"{'':{width}}{heading}".rstrip()] if intervals or len(titles) > 1 else []
    for name in names:
        cells = "".join(cell(title, prefix + name) for prefix, title in titles.items())
        lines.append(f"{name:{width}}{cells}".rstrip())
    skipped = f"; skipped, with no right answer to find: {summary['skipped']:,}" if summary["skipped"] else ""
    return "\n".join([*lines, f"Queries scored: {summary['queries']:,}{skipped}"])
