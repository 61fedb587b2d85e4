"""Write a trained model as one ONNX file, and check it against PyTorch.

  metriclab export runs/shop -o shop.onnx

The file takes `images` (float32, N×3×H×W in 0..1, any N) and gives `embeddings`. Normalisation is inside
it, and its metadata says how to resize a photo.
"""

import argparse

from metriclab.cli.serving import RUN
from metriclab.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help=RUN)
    parser.add_argument("--precision", choices=("32", "int8"), help="32 (default) or int8")
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("-o", "--output", metavar="MODEL.onnx", help="the file to write")
    either(
        "--upgrade", action="store_true", help="only keep the graph in the run, to serve it without PyTorch"
    )


def run(args: argparse.Namespace) -> int:
    from metriclab.console import say
    from metriclab.serving import export_onnx, load
    from metriclab.serving.int8 import cost_of_int8

    model = load(args.model, "cpu", args.precision)
    if args.upgrade:
        own = model.stored.card.own and model.precision != "int8"
        if not (model.served and (own or (model.stored.place / f"graph.{model.precision}").is_file())):
            raise InputError(
                f"No graph can be kept in {args.model}. Give a run's folder that can be written to."
            )
        print(f"{args.model} is now served without PyTorch.")
        return 0
    distance = export_onnx(model, args.output)
    if model.precision == "int8":
        say(cost_of_int8(model))
    print(f"Wrote {args.output}. In onnxruntime its embeddings are within {distance:.1e} of PyTorch's.")
    return 0
