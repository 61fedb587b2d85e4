"""A trained model, ready to embed. ONNX Runtime runs it on a CPU, and PyTorch on a GPU or in 16 bits."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from metriclab.console import progress_bar, say
from metriclab.data.decoding import BrokenImage
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError, listed
from metriclab.evaluation.arrays import as_array, refuse_rows
from metriclab.paths import is_npz
from metriclab.runs.onnx_runtime import as_batch
from metriclab.runs.stored import NotExportable, StoredModel
from metriclab.serving import hardware, int8
from metriclab.serving.embeddings import Embeddings, HeldOut
from metriclab.serving.graphs import OnnxModel, cached_graph, exported, require_torch
from metriclab.serving.photos import as_photos

if TYPE_CHECKING:
    from metriclab.data.samples import Samples
    from metriclab.models.embedder import Embedder

_BATCH_VALUES = 3 * 224**2  # of inputs in a batch: so few keep the activations in a core's cache
Batches = Iterator[tuple[slice, np.ndarray]]


class Model:
    """A trained model that embeds images, or vectors if it was trained on those.

    Get one from `metriclab.load` or `Index.model`, and not from the constructor. Threads may share one.

    Attributes:
        dim: The number of dimensions of an embedding.
        device: Where it runs, such as "cpu" or "cuda".
        precision: The type that it computes in: "float32", "int8", "bfloat16" or "float16".
        fingerprint: A hash of the weights and the preprocessing. Embeddings can be compared only if their
            models have the same one.
        takes_photos: False for a model that was trained on vectors or arrays.
    """

    def __init__(
        self,
        stored: StoredModel,
        held_out: Callable[[str], HeldOut | None] = lambda part: None,
        device: str = "auto",
        precision: str | int = 32,
        data_settings: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.stored, self._held_out, self._data_settings = stored, held_out, data_settings
        self.device, self.precision = hardware.choose(stored, device, precision)
        self.dim, own = stored.card.dim or stored.card.width, stored.card.own
        self.fingerprint = stored.fingerprint
        self.takes_photos = stored.preprocessing is not None
        self._shape, self._input_type = (own.shape, own.dtype) if own else ((stored.card.width,), "float32")
        self._lock = threading.Lock()
        if own:
            stored.graph()

    def __repr__(self) -> str:
        encoder = self.stored.card.encoder
        takes = f"{encoder['name']} at {self.preprocessing.size} px" if encoder else "a head on vectors"
        return f"Model({takes}, {self.dim} dimensions, on {self.device})"

    @cached_property
    def network(self) -> "Embedder":
        """The PyTorch module, in evaluation mode and on the model's device.

        Raises:
            InputError: PyTorch is not installed, or the model has parts of your own.
        """
        require_torch(self.stored)
        from metriclab.runs.model import load_model

        return load_model(self.stored).to(self.device)

    @cached_property
    def data_settings(self) -> dict[str, Any]:
        """The `data` settings of its run, such as `label_depth`, by which other images are read too."""
        from metriclab.data.readers.images import reader_settings

        return reader_settings(self._data_settings())

    @property
    def preprocessing(self) -> Preprocessing:
        """The rule that resizes a photo for the network, with the side in pixels as its `size`.

        Raises:
            InputError: The model takes no photos.
        """
        if self.stored.preprocessing is None:
            raise self.wrong_inputs()
        return self.stored.preprocessing

    @property
    def graph_precision(self) -> str:
        """The precision of its ONNX graph, "int8" or "float32", which an index records."""
        return "int8" if self.precision == "int8" else "float32"

    @cached_property
    def served(self) -> OnnxModel | None:
        """Its ONNX graph, or None for one of the few built-in networks that only PyTorch can run."""
        with self._lock:
            if self.precision == "int8":
                return cached_graph(self.stored, "int8", lambda: int8.quantise(self))
            try:
                return exported(self.stored)
            except NotExportable as error:
                say(f"{error} PyTorch runs it instead.")
                return None

    def held_out(self, part: str) -> HeldOut | None:
        """Embeddings and labels of a sample of the photos that the run held out, to calibrate on.

        Args:
            part: "val" or "test".

        Returns:
            The sample, or None if the run has no such part.
        """
        return (
            self.served.held_out.get(part)
            if self.precision == "int8" and self.served
            else self._held_out(part)
        )

    def embed(self, images: Any) -> np.ndarray:
        """Embed one or many images.

        Args:
            images: One or many paths, bytes, open files, PIL images, or arrays or tensors of plain pixels
                (H × W, H × W × C or C × H × W) that are not normalised. A folder or CSV stands for its
                images. A model that was trained on vectors or arrays takes those instead, or an .npz file.

        Returns:
            A float32 array of N × `dim`, even for one image. Its rows have length 1, so that a dot product
                is a cosine similarity.

        Raises:
            InputError: An image is missing or broken, or the model takes another kind of input.
        """
        if not self.takes_photos:
            inputs = self._arrays(images)
            return self._run(inputs, np.arange(len(inputs)))
        photos = as_photos(images, self)
        return self.embed_rows(lambda row: photos[row].open(), np.arange(len(photos)))[0]

    def embed_collection(self, source: "str | Path | Samples", skip_broken: bool = False) -> Embeddings:
        """Embed a whole data set, and keep each row's label and path.

        Args:
            source: A folder or CSV of images, an .npz file for a model of vectors, or what `read` returned.
            skip_broken: Leave out the images that cannot be decoded, and list them in `skipped`. By default
                they are an error.

        Returns:
            The embeddings, with full paths, and with groups that keep duplicates from matching each other.

        Raises:
            InputError: The source cannot be read, or an image is broken and not skipped.
        """
        from metriclab.serving.collection import embed_collection

        return embed_collection(self, source, skip_broken)

    def read(self, source: "str | Path | Samples", data: str | None = None, **settings: Any) -> "Samples":
        """List the images of a data set, in the way that the model's training data was read.

        Args:
            source: A folder, a CSV or a benchmark's folder or, for a model of vectors, an .npz file.
            data: The kind of data, such as "cars". By default the files tell.
            **settings: Arguments of the reader, such as `label_depth=1`, in place of the run's.

        Returns:
            A row for each image, with the label "" where there is none. Nothing is decoded yet.

        Raises:
            InputError: The source cannot be read, or a setting is wrong.
        """
        from metriclab.serving.collection import read_collection

        return read_collection(self, source, data, settings)

    def embeddings_in(self, npz: str | Path) -> Embeddings:
        """Read the embeddings in an .npz file or, for a model of vectors, embed the vectors in it.

        Args:
            npz: The file's path.

        Returns:
            The embeddings. Those that were read may be another model's, which `require_own` checks.
        """
        return Embeddings.read(npz) if self.takes_photos else self.embed_collection(npz)

    def embed_rows(
        self,
        image: Callable[[int], Image.Image],
        rows: np.ndarray,
        skip_broken: bool = False,
        keep: Callable[[int, np.ndarray], None] | None = None,
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Embed images that are loaded on demand, in several threads.

        Args:
            image: A function from a row's number to its PIL image.
            rows: The N numbers of the rows to embed.
            skip_broken: Go on past images that cannot be decoded. By default they are an error.
            keep: Called with each sound row's number and its embedding, as soon as that is ready.

        Returns:
            The N × `dim` embeddings, and each broken row's error. Those rows' embeddings mean nothing.
        """
        broken: dict[int, str] = {}

        def tolerant(row: int) -> Image.Image:
            try:
                return image(row)
            except BrokenImage as error:
                broken[int(row)] = str(error)
                return Image.new("RGB", (1, 1))

        def ready(part: slice, vectors: np.ndarray) -> None:
            for row, vector in zip(rows[part].tolist(), vectors, strict=True):
                if keep and row not in broken:
                    keep(row, vector)

        try:
            vectors = self._run(tolerant if skip_broken else image, rows, ready)
        except BrokenImage:
            for row in rows:  # decoding alone finds the others soon
                tolerant(row)
            if len(broken) < 2:
                raise
            raise unusable(f"{len(broken):,} images cannot be used:", list(broken.values())) from None
        return vectors, dict(sorted(broken.items()))

    def require_own(self, embeddings: Embeddings) -> np.ndarray:
        """Check that this model made some embeddings, since another's similarities would mean nothing.

        Args:
            embeddings: What `embed_collection` or `Embeddings.read` returned.

        Returns:
            Their vectors, N × `dim`.

        Raises:
            InputError: Another model made them.
        """
        if embeddings.model != self.fingerprint or embeddings.vectors.shape[1] != self.dim:
            raise InputError(
                f"These vectors come from another model ({embeddings.model}, not {self.fingerprint}). "
                "Embed the photos again with this one."
            )
        return embeddings.vectors

    def wrong_inputs(self) -> InputError:
        """The error that says what a model of vectors or arrays takes, for when it is given anything else."""
        if self.stored.card.own:
            return InputError(
                "This model was trained on arrays, and does not know how to turn a photo into one. Give it "
                f"{self._input_type} arrays of shape {self._shape}, prepared as in training, or an .npz file "
                "with one of them flattened in each row."
            )
        return InputError(
            f"This model was trained with data=vectors, so it takes rows of {self._shape[0]} "
            "numbers (a matrix, or an .npz file), and no images."
        )

    def _arrays(self, given: Any) -> np.ndarray:
        try:
            rows = as_array(self.read(given).vectors if is_npz(given) else given, "inputs")
        except InputError as error:
            raise InputError(f"{error} {self.wrong_inputs()}") from None
        rows, width = rows[None] if rows.shape == self._shape else rows, math.prod(self._shape)
        if rows.shape[1:] not in (self._shape, (width,)):
            raise self.wrong_inputs()
        flat = rows.reshape(len(rows), width)
        refuse_rows(~np.isfinite(flat).all(1), "of the inputs holds NaN or infinity", "Remove it.")
        if (inputs := flat.astype(self._input_type)).dtype.kind != "f":
            refuse_rows(
                (inputs != flat).any(1), f"of the inputs is not {inputs.dtype}", "Give it as in training."
            )
        return inputs.reshape(-1, *self._shape)

    def _run(
        self, inputs: Any, rows: np.ndarray, ready: Callable[[slice, np.ndarray], None] = lambda *_: None
    ) -> np.ndarray:
        """`inputs` is an array, or a function from a row to its photo."""
        vectors = np.empty((len(rows), self.dim), np.float32)
        batches = self._batches(inputs, rows) if len(rows) else ()
        with progress_bar("Embedding" if len(rows) > 100 else None) as progress:
            for part, batch in batches:
                if batch.shape != vectors[part].shape:
                    raise self.stored.damaged("its graph does not fit its description.")
                if (unsound := ~(np.vecdot(batch, batch) > 0.5)).any():
                    raise InputError(
                        f"Row {part.start + unsound.argmax()} has no embedding. The model gave NaN or zeros: "
                        "check its weights, and use precision 32."
                    )
                vectors[part] = batch
                ready(part, batch)
                progress(part.stop, len(rows))
        return vectors

    def _batches(self, inputs: Any, rows: np.ndarray) -> Batches:
        if not (self.device == "cpu" and self.precision in ("float32", "int8") and self.served):
            return hardware.in_torch(self, inputs, rows)
        if not self.takes_photos:
            size = max(_BATCH_VALUES // math.prod(self._shape), 1)
            return self.served.graph.map(lambda part: inputs[rows[part]], len(rows), min(size, 256))
        rule = self.preprocessing
        size = 1 if self.precision == "int8" else min(max(_BATCH_VALUES // (3 * rule.size**2), 1), 16)
        return self.served.graph.map(
            lambda part: as_batch([rule(inputs(row)) for row in rows[part].tolist()]), len(rows), size
        )


def unusable(heading: str, problems: list[str]) -> InputError:
    """The error that lists the images that cannot be used, under a `heading`."""
    return InputError("\n".join([heading, *listed(problems)]))
