"""Embed a folder or CSV of images with a trained model.

  metriclab embed runs/shop photos -o photos.npz
  metriclab embed runs/shop data=cars data.root=cars196 -o cars.npz

Writes `embeddings` (float32, of length 1), `labels` and `paths`, which `metriclab evaluate` and
`metriclab index` read. The images need no labels.
"""

import argparse

from metriclab.cli.serving import RUN, add_hardware_arguments, listing
from metriclab.cli.sources import Source, add_source_arguments
from metriclab.errors import InputError
from metriclab.outputs import output_file
from metriclab.paths import require_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", help=RUN)
    add_source_arguments(parser)
    add("-o", "--output", required=True, metavar="OUT.npz", help="gets embeddings, labels and paths")
    add("--skip-broken", action="store_true", help="leave out images that cannot be read, and name them")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_model(args.model)
    if not (source := Source.of(args)):
        raise InputError("Name the IMAGES too: metriclab embed RUN IMAGES -o OUT.npz")

    from metriclab.console import say
    from metriclab.serving import load
    from metriclab.serving.embeddings import EMBEDDINGS
    from metriclab.serving.int8 import cost_of_int8

    output = output_file(args.output, EMBEDDINGS, [source.root])
    model = load(args.model, args.device, args.precision)
    embeddings = model.embed_collection(
        samples := source.read(model), args.skip_broken or source.skips_broken
    )
    embeddings.save(output)
    if model.precision == "int8":
        say(cost_of_int8(model, samples))
    if embeddings.skipped:
        say(listing(f"Skipped {len(embeddings.skipped):,}:", embeddings.skipped))
    print(f"Wrote {len(embeddings.paths):,} × {model.dim} embeddings to {args.output}.")
    return 0
