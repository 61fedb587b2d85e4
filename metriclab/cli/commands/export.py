"""Write a trained model as one ONNX file, and check it against PyTorch.

  metriclab export runs/shop -o shop.onnx

The file takes `images` (float32, N×3×H×W in 0..1, any N) and gives `embeddings`. Normalisation is inside
it, and its metadata says how to resize a photo.
"""

import argparse

from metriclab.cli.paths import require_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="a finished run's folder, or an index")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL.onnx", help="the file to write")


def run(args: argparse.Namespace) -> int:
    require_model(args.model)

    from metriclab.serving import export_onnx, load

    distance = export_onnx(load(args.model, "cpu"), args.output)
    print(f"Wrote {args.output}. In onnxruntime its embeddings are within {distance:.1e} of PyTorch's.")
    return 0
