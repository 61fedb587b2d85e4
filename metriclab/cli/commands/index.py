"""Make a searchable index of a folder or CSV of images, or bring one up to date.

  metriclab index runs/shop photos -o shop.index
  metriclab index dinov2_small photos -o shop.index --precision int8 --dim 64 --codes int8
  metriclab index shop.index --calibrate phone-photos
  metriclab index shop.index --duplicates --suspects

Run again, it embeds only new and changed photos and drops deleted ones. The index is one file, and holds
the model too. Given only an index, the command describes it.
"""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from metriclab.cli.serving import RUN, add_hardware_arguments, listing, printable
from metriclab.cli.sources import Source, add_source_arguments
from metriclab.errors import InputError
from metriclab.paths import is_npz, require_images

if TYPE_CHECKING:
    from metriclab.serving import Changes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", help=RUN)
    add_source_arguments(parser, "a folder, a CSV, or what `metriclab embed` wrote")
    add("-o", "--output", metavar="INDEX", help="the index to create, or to bring up to date")
    add("--rebuild", action="store_true", help="replace a damaged index, or another model's")
    add("--prune", action="store_true", help="also drop unreachable photos, and allow dropping over half")
    add("--exact-up-to", type=int, metavar="N", help="search more photos approximately (default: 50000)")
    add("--dim", type=int, metavar="N", help="keep only N dimensions of each vector, by PCA")
    add("--codes", help="store each as float32 (default), int8 or binary")
    add(
        "--calibrate",
        metavar="QUERIES",
        help="set the no-match rule from a folder or CSV of labelled queries",
    )
    add("--upgrade", action="store_true", help="rewrite an older index, so that it needs no PyTorch")
    add(
        "--duplicates",
        nargs="?",
        type=float,
        const=0.95,
        metavar="SIMILARITY",
        help="list sets of photos at least this similar (default: 0.95)",
    )
    add(
        "--suspects",
        nargs="?",
        type=int,
        const=5,
        metavar="K",
        help="list photos whose K nearest all carry another label (default: 5)",
    )
    add("--json", action="store_true", help="print one JSON document")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    source = Source.of(args)
    updates = (
        args.output or args.rebuild or args.prune or args.codes or {args.exact_up_to, args.dim} != {None}
    )
    if (source or updates) and not (source and args.output):
        raise InputError("To make or update an index, give all of: metriclab index RUN IMAGES -o INDEX")
    if args.calibrate:
        require_images(args.calibrate)

    from metriclab.serving import Index

    report: dict[str, Any] = {}
    lines = []
    if source:
        report["changes"] = changes = _update(args, source)
        counts = ", ".join(
            f"{getattr(changes, name):,} {name}" for name in ("added", "changed", "removed", "unchanged")
        )
        lines.append(f"{counts}; {changes.embedded:,} embedded.")
    index = Index(args.output or args.model, args.device)
    if args.calibrate:
        index.calibrate(args.calibrate)
    elif args.upgrade:
        index.upgrade()
    report |= {
        "photos": len(index),
        "recall": index.recall,
        "costs": index.costs,
        "threshold": index.threshold(),
    }
    lines += [
        str(index),
        *index.costs,
        str(index.threshold() or "No labelled photos to calibrate on, so everything matches."),
    ]
    if args.duplicates is not None:
        report["duplicates"] = sets = index.duplicates(args.duplicates)
        lines.append(f"Sets of near-duplicates: {len(sets):,}")
        for matches in sets:
            lines += [
                "",
                *(printable(f"  {m.similarity:.3f}  {m.path}  {m.label}".rstrip()) for m in matches),
            ]
    if args.suspects is not None:
        report["suspects"] = suspects = index.suspects(args.suspects)
        lines.append(f"Photos whose neighbours all carry another label: {len(suspects):,}")
        for suspect in suspects:
            among = ", ".join(dict.fromkeys(match.label for match in suspect.neighbours))
            lines.append(printable(f"  {suspect.path}  {suspect.label}, among {among}"))
    print(json.dumps(report, default=asdict) if args.json else "\n".join(lines))
    return 0


def _update(args: argparse.Namespace, source: Source) -> "Changes":
    from metriclab.console import say
    from metriclab.serving import load, update_index

    model = load(args.model, args.device, args.precision)
    limit = {} if args.exact_up_to is None else {"exact_up_to": args.exact_up_to}
    images = source.root if source.root and is_npz(source.root) and model.takes_photos else source.read(model)
    changes = update_index(
        model,
        images,
        args.output,
        rebuild=args.rebuild,
        prune=args.prune,
        dim=args.dim,
        codes=args.codes,
        **limit,
    )
    for caveat in model.stored.caveats:
        say(caveat)
    if changes.skipped:
        say(listing(f"Skipped {len(changes.skipped):,}:", changes.skipped))
    if changes.unreachable:
        heading = f"Kept {len(changes.unreachable):,} out of reach; --prune drops them:"
        say(listing(heading, changes.unreachable))
    return changes
