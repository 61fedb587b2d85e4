"""A trained model, ready to embed."""

import hashlib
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
from metriclab.evaluation.inputs import as_matrix, refuse_rows
from metriclab.models.embedder import Embedder
from metriclab.models.inputs import Images, Inputs, Vectors, embed
from metriclab.models.precision import Precision, compute_dtype
from metriclab.ranges import require_choice
from metriclab.runs.lineage import Lineage
from metriclab.serving.embeddings import Embeddings, is_npz
from metriclab.serving.photos import as_photos

_PRECISIONS = tuple(name for name in get_args(Precision) if isinstance(name, str))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Embeddings of photos that the model was not trained on."""

    vectors: np.ndarray
    labels: np.ndarray


class Model:
    """What `metriclab.load` returns. `network` is the PyTorch module, in evaluation mode."""

    def __init__(
        self,
        network: Embedder,
        held_out: Callable[[str], HeldOut | None] = lambda part: None,
        device: str = "auto",
        precision: Precision = 32,
        data_settings: Settings | None = None,
        lineage: Callable[[], Lineage] = lambda: Lineage(unseen_only=()),
    ) -> None:
        require_choice("precision", str(precision), _PRECISIONS)
        self.device = _device(device)
        self.dtype = compute_dtype(precision, self.device)
        self.network = network.to(self.device).eval()
        self.held_out = held_out  # of "val" or "test", read only when an index is calibrated
        self.data_settings = dict(data_settings or {})  # how its training data was read
        self.lineage = lineage  # what it was trained on

    def __repr__(self) -> str:
        encoder = self.network.encoder
        takes = f"{encoder.spec.name} at {self.preprocessing.size} px" if encoder else "a head on vectors"
        return f"Model({takes}, {self.dim} dimensions, on {self.device})"

    @property
    def dim(self) -> int:
        return self.network.head.dim

    @property
    def preprocessing(self) -> Preprocessing:
        if self.network.encoder is None:
            raise self._takes_vectors()
        return self.network.encoder.spec.preprocessing

    @cached_property
    def fingerprint(self) -> str:
        """The same for two models exactly when their weights and preprocessing are."""
        digest = hashlib.sha256(repr(self.network.encoder and self.network.encoder.spec).encode())
        for _, weights in sorted(self.network.state_dict().items()):
            digest.update(weights.cpu().contiguous().numpy())
        return digest.hexdigest()[:16]

    def embed(self, images: Any) -> np.ndarray:
        """Unit embeddings, images × `dim`, in float32.

        `images` is one or many paths, PIL images, or arrays or tensors of plain pixels. A folder or CSV
        stands for its images. A model trained with `data=vectors` takes a matrix of such vectors instead.
        """
        if self.network.encoder is None:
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
        return Embeddings.read(npz) if self.network.encoder else self.embed_collection(npz)

    def read(self, source: str | Path | Samples, data: str | None = None, **settings: Any) -> Samples:
        """The table of `source`, read as the model's training data was.

        Args:
            source: A folder, a CSV or a benchmark's folder or, for a head, an .npz file.
            data: The kind of data, such as "cars", if its files do not tell.
            settings: For its reader, such as `label_depth=1`, in place of the run's.
        """
        aside = settings.pop("set_aside", None)
        if not isinstance(source, Samples):
            if not (is_npz(source) or self.network.encoder):
                raise self._takes_vectors()
            source = (
                read_vectors(source)
                if is_npz(source)
                else read_images(source, self.data_settings, data, **settings)
            )
        if source.vectors is None and not self.network.encoder:
            raise self._takes_vectors()
        if source.vectors is not None and self.network.encoder:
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
            matrix = as_matrix(vectors, "vectors")
        except InputError as error:
            raise InputError(f"{error} {self._takes_vectors()}") from None
        if matrix.shape[1] != self.network.head.width:
            raise self._takes_vectors()
        return self._run(Vectors(torch.tensor(matrix.astype(np.float32))), np.arange(len(matrix)))

    def _run(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, self.dim), np.float32)
        with progress_bar("Embedding" if len(rows) > 100 else None) as progress:
            vectors = embed(self.network, inputs, rows, self.device, self.dtype, progress).cpu().numpy()
        advice = "The model gave NaN or zeros: check its weights, and use precision 32."
        refuse_rows(~(np.vecdot(vectors, vectors) > 0.5), "has no embedding", advice)
        return vectors

    def _takes_vectors(self) -> InputError:
        return InputError(
            f"This model was trained with data=vectors, so it takes rows of {self.network.head.width} "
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
