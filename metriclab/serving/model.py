"""A trained model, ready to embed."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image

from metriclab.console import progress_bar
from metriclab.data.catch_all import set_aside
from metriclab.data.check import check_samples
from metriclab.data.copies import content_hashes, merged_groups
from metriclab.data.decoding import BrokenImage
from metriclab.data.readers.images import Settings, read_images
from metriclab.data.readers.vectors import read_vectors
from metriclab.data.samples import Samples
from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError, listed
from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.inputs import as_array, refuse_rows
from metriclab.models.embedder import Embedder
from metriclab.models.inputs import Images, Inputs, Vectors, embed
from metriclab.models.precision import Precision, compute_dtype
from metriclab.ranges import require_choice
from metriclab.runs.model import load_model
from metriclab.runs.runtime import Session
from metriclab.runs.stored import StoredModel
from metriclab.serving.embeddings import Embeddings, is_npz
from metriclab.serving.photos import as_photos

_PRECISIONS = tuple(name for name in get_args(Precision) if isinstance(name, str))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Embeddings of photos that the model was not trained on."""

    vectors: np.ndarray
    labels: np.ndarray


class Model:
    """What `metriclab.load` returns."""

    def __init__(
        self,
        stored: StoredModel,
        held_out: Callable[[str], HeldOut | None] = lambda part: None,
        device: str = "auto",
        precision: Precision = 32,
        data_settings: Settings | None = None,
    ) -> None:
        require_choice("precision", str(precision), _PRECISIONS)
        self.stored, own = stored, stored.card.own
        self.device = _device("cpu" if own and device == "auto" else device)
        self.dtype = compute_dtype(32 if own and precision == "auto" else precision, self.device)
        self.held_out = held_out  # of "val" or "test", read only when an index is calibrated
        self.data_settings = dict(data_settings or {})  # how its training data was read
        self.takes_photos = stored.preprocessing is not None
        self._shape, self._input_type = (own.shape, own.dtype) if own else ((stored.card.width,), "float32")
        self._session = None
        if own and (self.device.type, self.dtype) == ("cpu", torch.float32):
            self._session = Session(stored.graph(), torch.get_num_threads())
        else:
            _ = self.network

    def __repr__(self) -> str:
        encoder = self.stored.card.encoder
        takes = f"{encoder['name']} at {self.preprocessing.size} px" if encoder else "a head on vectors"
        return f"Model({takes}, {self.dim} dimensions, on {self.device})"

    @cached_property
    def network(self) -> Embedder:
        """The PyTorch module, in evaluation mode."""
        return load_model(self.stored).to(self.device)

    @property
    def dim(self) -> int:
        return self.stored.card.dim or self.stored.card.width

    @property
    def preprocessing(self) -> Preprocessing:
        if self.stored.preprocessing is None:
            raise self._takes_vectors()
        return self.stored.preprocessing

    @property
    def caveats(self) -> list[str]:
        """What to know before comparing this model's results with its run's scores."""
        distance = self.stored.card.distance
        return [
            f"The run was scored by {distance}, but is served by cosine, which may rank otherwise."
        ] * bool(distance)

    @cached_property
    def fingerprint(self) -> str:
        """The same for two models exactly when their weights and preprocessing are."""
        if own := self.stored.card.own:
            return hashlib.sha256(f"{self.stored.preprocessing}{own.sha256}".encode()).hexdigest()[:16]
        digest = hashlib.sha256(repr(self.network.encoder and self.network.encoder.spec).encode())
        for _, weights in sorted(self.network.state_dict().items()):
            digest.update(weights.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def embed(self, images: Any) -> np.ndarray:
        """Unit embeddings, images × `dim`, in float32.

        `images` is one or many paths, PIL images, or arrays or tensors of plain pixels. A folder or CSV
        stands for its images. A model trained with `data=vectors` takes a matrix of such vectors instead.
        """
        if not self.takes_photos:
            return self._project(images)
        photos = as_photos(images, self.data_settings)
        return self.embed_rows(lambda row: photos[row].open(), np.arange(len(photos)))[0]

    def embed_collection(self, source: str | Path | Samples, skip_broken: bool = False) -> Embeddings:
        """Embed a folder or CSV of images, or for a head an .npz file of vectors, or what `read` gave.

        The result has labels and full paths, and groups that keep the copies of a photo from matching.
        `skip_broken` leaves out images that cannot be decoded.
        """
        samples = source if isinstance(source, Samples) else self.read(source)
        file = None if isinstance(source, Samples) else Path(source).expanduser().absolute()
        broken: dict[int, str] = {}
        if samples.vectors is not None:
            vectors, paths = self._project(samples.vectors), samples.paths
        else:
            vectors, broken = self.embed_rows(samples.image, np.arange(len(samples)), skip_broken)
            if len(broken) == len(samples):
                raise unusable("None of the images can be used:", list(broken.values()))
            rows = np.delete(np.arange(len(samples)), list(broken))
            vectors, samples = vectors[rows], samples.take(rows)
            paths = np.array([os.path.join(samples.root, path) for path in samples.paths.tolist()])  # noqa: PTH118
        labels, skipped = samples.labels, tuple(broken.values())
        return Embeddings(
            vectors, labels, paths, self.fingerprint, _groups(samples), samples.splits, skipped, file
        )

    def embeddings_in(self, npz: str | Path) -> Embeddings:
        """What an .npz file stands for: the embeddings that it holds or, to a head, vectors to embed."""
        return Embeddings.read(npz) if self.takes_photos else self.embed_collection(npz)

    def read(self, source: str | Path | Samples, data: str | None = None, **settings: Any) -> Samples:
        """The table of `source`, read as the model's training data was.

        Args:
            source: A folder, a CSV or a benchmark's folder or, for a head, an .npz file.
            data: The kind of data, such as "cars", if its files do not tell.
            settings: For its reader, such as `label_depth=1`, in place of the run's.
        """
        aside = settings.pop("set_aside", None)
        if not isinstance(source, Samples):
            if not (is_npz(source) or self.takes_photos):
                raise self._takes_vectors()
            source = (
                read_vectors(source)
                if is_npz(source)
                else read_images(source, self.data_settings, data, **settings)
            )
        if source.vectors is None and not self.takes_photos:
            raise self._takes_vectors()
        if source.vectors is not None and self.takes_photos:
            raise InputError("This model takes images, and that file holds vectors. Give a folder or a CSV.")
        if aside is None:  # the run's labels, which other data need not have
            aside = [name for name in self.data_settings.get("set_aside") or () if str(name) in source.labels]
        return set_aside(source, aside)

    def embed_rows(
        self, image: Callable[[int], Image.Image], rows: np.ndarray, skip_broken: bool = False
    ) -> tuple[np.ndarray, dict[int, str]]:
        """An embedding of each `image(row)`, and each broken row's error. Ignore those rows' embeddings."""
        broken: dict[int, str] = {}

        def tolerant(row: int) -> Image.Image:
            try:
                return image(row)
            except BrokenImage as error:
                broken[int(row)] = str(error)
                return Image.new("RGB", (1, 1))

        try:
            vectors = self._run(Images(tolerant if skip_broken else image, self.preprocessing), rows)
        except BrokenImage:
            for row in rows:  # decoding alone finds the others soon
                tolerant(row)
            if len(broken) < 2:
                raise
            raise unusable(f"{len(broken):,} images cannot be used:", list(broken.values())) from None
        return vectors, dict(sorted(broken.items()))

    def require_own(self, embeddings: Embeddings) -> np.ndarray:
        """The vectors, if this model made them. Another's would give similarities that mean nothing."""
        if embeddings.model != self.fingerprint or embeddings.vectors.shape[1] != self.dim:
            raise InputError(
                f"These vectors come from another model ({embeddings.model}, not {self.fingerprint}). "
                "Embed the photos again with this one."
            )
        return embeddings.vectors

    def _project(self, vectors: Any) -> np.ndarray:
        if is_npz(vectors):
            vectors = read_vectors(vectors).vectors
        try:
            rows = as_array(vectors, "inputs")
        except InputError as error:
            raise InputError(f"{error} {self._takes_vectors()}") from None
        if rows.ndim > 1 and rows.shape == self._shape:
            rows = rows[None]
        if rows.shape[1:] not in (self._shape, (math.prod(self._shape),)):
            raise self._takes_vectors()
        flat = rows.reshape(len(rows), math.prod(self._shape))
        refuse_rows(~np.isfinite(flat).all(1), "of the inputs holds NaN or infinity", "Remove it.")
        inputs = flat.astype(self._input_type)
        if inputs.dtype.kind != "f":
            refuse_rows(
                (inputs != flat).any(1), f"of the inputs is not {inputs.dtype}", "Give it as in training."
            )
        return self._run(Vectors(torch.tensor(inputs.reshape(-1, *self._shape))), np.arange(len(rows)))

    def _run(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, self.dim), np.float32)
        with progress_bar("Embedding" if len(rows) > 100 else None) as progress:
            if self._session:
                vectors = np.empty((len(rows), self.dim), np.float32)
                for part in blocks(len(rows), 16):
                    batch = inputs.load(rows[part])
                    vectors[part] = self._session((batch / 255 if self.takes_photos else batch).numpy())
                    progress(part.stop, len(rows))
            else:
                vectors = embed(self.network, inputs, rows, self.device, self.dtype, progress).cpu().numpy()
        advice = "The model gave NaN or zeros: check its weights, and use precision 32."
        refuse_rows(~(np.vecdot(vectors, vectors) > 0.5), "has no embedding", advice)
        return vectors

    def _takes_vectors(self) -> InputError:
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


def _groups(samples: Samples) -> np.ndarray | None:
    """The groups, with each photo's copies in one. Their names also hold beside another file's groups."""
    if samples.benchmark:
        return samples.groups
    with progress_bar("Finding copies" if len(samples) > 100 else None) as progress:
        check = check_samples(samples, progress=progress)
    if (merged := merged_groups(check.samples)) is None or merged is samples.groups:
        return merged
    own = np.full(len(samples), "") if samples.groups is None else samples.groups
    names = {
        group: f"copies {value:016x}"
        for group, value in zip(merged, content_hashes(check.samples), strict=True)
        if group
    }
    names |= {group: name for group, name in zip(merged, own, strict=True) if name}
    return np.array([names.get(group, "") for group in merged])


def unusable(heading: str, problems: list[str]) -> InputError:
    return InputError("\n".join([heading, *listed(problems)]))


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(
            f"There is no device '{name}' here. Choose auto, cpu, or one such as cuda:0."
        ) from None
    return torch.device(name)
