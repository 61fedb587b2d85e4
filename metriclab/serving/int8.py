"""Quantises a model on its run's own photos, and measures what that costs."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from metriclab.runs.onnx_runtime import Graph, as_batch
from metriclab.serving.compression_loss import describe_cost
from metriclab.serving.embeddings import HeldOut
from metriclab.serving.graphs import OnnxModel, exported

if TYPE_CHECKING:
    from metriclab.data.samples import Samples
    from metriclab.serving.model import Model

_HELD_OUT = 400  # photos of a part that are embedded again
_GIVEN = 100  # photos that the cost is measured on, for a model without held-out ones
_SCALES = 32  # photos that set the scales


def quantise(model: "Model") -> OnnxModel:
    """A no-match threshold must be set in the precision that is served, so held-out photos come along."""
    from metriclab.runs.onnx_weights import quantised
    from metriclab.serving.collection import held_out_photos

    whole, parts = exported(model.stored), held_out_photos(model)
    pixels = {part: _pixels(model, samples, _HELD_OUT) for part, samples in parts.items()}
    pixels = {part: found for part, found in pixels.items() if found[0]}
    part = next(iter(pixels), None)
    photos = pixels[part][0] if part else [model.preprocessing(_collage(seed)) for seed in range(_SCALES)]
    graph = quantised(whole.graph, (as_batch([each]) for each in photos[:: -(-len(photos) // _SCALES)]))
    held_out = {name: HeldOut(_embedded(graph, each), labels) for name, (each, labels) in pixels.items()}
    after = held_out[part].vectors if part else _embedded(graph, photos)
    before = _embedded(whole.graph, photos)
    cost = describe_cost("int8", before, after, after, pixels[part][1], "held-out photos") if part else ""
    return OnnxModel(graph, whole.error + float(np.linalg.norm(after - before, axis=1).max()), cost, held_out)


def cost_of_int8(model: "Model", given: "Samples | None" = None) -> str:
    """As measured on the run's held-out photos or, without those, on some of the `given` ones."""
    assert model.served
    if model.served.cost:
        return model.served.cost
    photos, labels = _pixels(model, given, _GIVEN) if given else ([], np.array([]))
    if not photos:
        return "The cost of int8 was not measured, since no held-out photos are at hand."
    before, after = (_embedded(each.graph, photos) for each in (exported(model.stored), model.served))
    return describe_cost("int8", before, after, after, labels, "of these photos")


def _pixels(model: "Model", samples: "Samples", count: int) -> tuple[list[np.ndarray], np.ndarray]:
    from metriclab.data.decoding import BrokenImage
    from metriclab.data.samples import balanced_subset, factorize

    pixels = {}
    for row in balanced_subset(factorize(samples.labels)[1], count, per_turn=10).tolist():
        try:
            pixels[row] = model.preprocessing(samples.image(row))
        except BrokenImage:
            continue
    return list(pixels.values()), samples.labels[list(pixels)]


def _embedded(graph: Graph, pixels: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(
        [each for _, each in graph.map(lambda part: as_batch(pixels[part]), len(pixels), 1)]
    )


def _collage(seed: int, side: int = 448) -> Image.Image:
    """Overlapping discs of all sizes, which excite a network much as a photo does."""
    random, image = np.random.default_rng(seed), Image.new("RGB", (side, side))
    pen, palette = ImageDraw.Draw(image), random.integers(256, size=(6, 3))
    for radius in np.sort(4 / np.sqrt(random.random(random.integers(200, 3000)) + 1e-4))[::-1]:
        centre, half = random.random(2) * side, radius * random.uniform(0.3, 3) ** np.array([1, -1])
        colour = (random.choice(palette) * random.uniform(0.3, 1.2)).clip(0, 255).astype(int)
        pen.ellipse((*(centre - half), *(centre + half)), tuple(colour))
    return image
