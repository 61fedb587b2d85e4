"""Embed a folder or CSV of images with a trained model.

  metriclab embed runs/shop photos -o photos.npz

Writes `embeddings` (float32, of length 1), `labels` and `paths`, which `metriclab evaluate` and
`metriclab index` read. The images need no labels.
"""

import argparse

from metriclab.cli.paths import require_images, require_model
from metriclab.cli.serving import add_hardware_arguments, listing
from metriclab.outputs import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", help="a finished run's folder, or an index")
    add("images", metavar="IMAGES", help="a folder or a CSV")
    add("-o", "--output", required=True, metavar="OUT.npz", help="gets embeddings, labels and paths")
    add("--skip-broken", action="store_true", help="leave out images that cannot be read, and name them")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_model(args.model)
    require_images(args.images)

    from metriclab.console import say
    from metriclab.serving import load
    from metriclab.serving.embeddings import EMBEDDINGS

    output = output_file(args.output, EMBEDDINGS, [args.images])
    model = load(args.model, args.device, args.precision)
    embeddings = model.embed_collection(args.images, args.skip_broken)
    embeddings.save(output)
    if embeddings.skipped:
        say(listing(f"Skipped {len(embeddings.skipped):,}:", embeddings.skipped))
    print(f"Wrote {len(embeddings.paths):,} × {model.dim} embeddings to {args.output}.")
    return 0
