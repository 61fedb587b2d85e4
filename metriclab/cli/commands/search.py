"""Find the most similar photos in an index, and predict a label.

  metriclab search shop.index new.jpg
  metriclab search shop.index new-photos/ -k 3 --picture results.png

The label is the best match's. Below a similarity that was calibrated for the index, it is "no match".
Either way the nearest label is shown, with the chance that it is right.
"""

import argparse
import json
from typing import TYPE_CHECKING, Any

from metriclab.cli.serving import add_hardware_arguments, printable
from metriclab.outputs import is_same_file, output_file
from metriclab.paths import existing, is_npz, require_index

if TYPE_CHECKING:
    from metriclab.serving import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("index", metavar="INDEX", help="what `metriclab index` wrote")
    add(
        "photos",
        nargs="+",
        metavar="PHOTO",
        help="photos, folders or CSVs; or one file from `metriclab embed`",
    )
    add("-k", type=int, default=5, help="matches for each photo (default: 5)")
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--false-match-rate",
        type=float,
        default=0.05,
        metavar="RATE",
        help="how often a thing that is not in the index may get a label (default: 0.05)",
    )
    either("--threshold", type=float, metavar="SIMILARITY", help="in place of the calibrated one")
    add("--exact", action="store_true", help="compare with every photo, even in a large index")
    add("--picture", metavar="FILE.png", help="save a picture of the results")
    add(
        "--json",
        action="store_true",
        help="print [{query, label, matches: [{path, label, similarity}], nearest, confidence}]",
    )
    add_hardware_arguments(parser, device="cpu")  # for a few photos, starting a GPU takes longer


def run(args: argparse.Namespace) -> int:
    require_index(args.index)
    for photo in args.photos:
        existing(photo, "photo")

    from metriclab.console import say
    from metriclab.serving import Index, picture
    from metriclab.serving.photos import as_photos

    if args.picture:
        output_file(args.picture, picture.PICTURE, args.photos)
    index = Index(args.index, args.device, args.precision)
    queries, photos = args.photos[0] if len(args.photos) == 1 else args.photos, None
    if args.picture and not is_npz(queries):
        # The last search's picture may lie in a folder of queries.
        given = as_photos(queries, index.model)
        queries = photos = [photo for photo in given if not is_same_file(photo.name, args.picture)]
    results = index.search(
        queries, args.k, false_match_rate=args.false_match_rate, threshold=args.threshold, exact=args.exact
    )
    if args.picture:
        picture.save_picture(results, args.picture, photos)
        if len(results) > picture.MOST_ROWS or len(results[0].matches) > picture.MOST_COLUMNS:
            say(
                f"The picture shows at most {picture.MOST_ROWS} queries, {picture.MOST_COLUMNS} matches each."
            )
    if index.recall is not None and not args.exact:
        say(str(index))
    if args.threshold is None:
        threshold = index.threshold(args.false_match_rate)
        say(str(threshold or "This index has no threshold. Set one with --threshold."))
    print(json.dumps(list(map(_record, results))) if args.json else "\n\n".join(map(_text, results)))
    return 0


def _record(result: "Result") -> dict[str, Any]:
    matches = [
        {key: value for key, value in vars(match).items() if value is not None} for match in result.matches
    ]
    return {"query": result.query, "label": result.label, "matches": matches} | {
        "nearest": result.nearest,
        "confidence": result.confidence,
    }


def _text(result: "Result") -> str:
    verdict = "no match" if result.label is None else result.label or "a match, with no label"
    if result.label is None and result.nearest:
        verdict += f"; nearest is {result.nearest}"
    if result.confidence is not None and result.nearest:
        verdict += f" (confidence {result.confidence:.0%})"
    width = max(len(match.label) for match in result.matches)
    lines = [f"  {match.similarity:6.3f}  {match.label:{width}}  {match.path}" for match in result.matches]
    return "\n".join(map(printable, [f"{result.query}: {verdict}", *lines]))
