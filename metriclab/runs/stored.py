"""A saved model's files, read without torch. None of them can name code to run.

`model.json` describes the model and `model.safetensors` holds its weights. One with parts of the user's
own also has `graph.onnx` and `graph.weights`.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter, ValidationError

from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError, RunError
from metriclab.paths import require_run
from metriclab.runs.archive import Archive, arrays_in
from metriclab.runs.onnx_runtime import WEIGHTS_FILE, Graph
from metriclab.storage import require_format

if TYPE_CHECKING:
    from metriclab.runs.lineage import Lineage

FORMAT = 2
CARD, WEIGHTS, GRAPH = "model.json", "model.safetensors", "graph.onnx"


class NotExportable(RunError):
    """The error for a network that ONNX cannot express. `cause` is the reason alone."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"This model cannot be exported to ONNX: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class CustomModel:
    """A model with parts of the user's own, which only its graph can run."""

    shape: tuple[int, ...]  # of one input
    dtype: str
    sha256: tuple[str, str] = ("", "")  # of the graph's two files
    error: float = 0  # the largest distance found between the graph's embeddings and PyTorch's
    refusal: str | None = None  # why there is no graph


@dataclass(frozen=True)
class ModelCard:
    """What `model.json` holds. Format 1 ends with `dim`."""

    format: int
    encoder: dict[str, Any] | None  # an `EncoderSpec`, if the model takes photos
    width: int  # of the head's input
    dim: int | None  # of its output, if it has a projection
    sha256: str | None = None  # of the weights
    trained_on: dict[str, Any] | None = None  # a `Lineage`
    own: CustomModel | None = None
    distance: str | None = None  # what the run was scored by, if that ranks otherwise than the cosine


@dataclass(frozen=True)
class StoredModel:
    """The model in a run's folder or in an index, whose files `read` gives by name."""

    place: Path
    read: Callable[[str], bytes | memoryview]
    archive: Archive | None = None  # the index that it lies in

    @classmethod
    def at(cls, folder: Path) -> Self:
        require_run(folder)
        return cls(folder, cache(lambda name: (folder / name).read_bytes()))  # the run may go meanwhile

    @classmethod
    def inside(cls, archive: Archive) -> Self:
        return cls(archive.path, lambda name: archive.get(name).data, archive)

    @cached_property
    def card(self) -> ModelCard:
        try:
            stored = json.loads(bytes(self.read(CARD)))
        except (json.JSONDecodeError, UnicodeError) as error:
            raise self.damaged(error) from error
        require_format(stored.get("format") if isinstance(stored, dict) else None, FORMAT, self.place / CARD)
        return self.parsed(ModelCard, stored)

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        encoder = self.card.encoder
        return None if encoder is None else self.parsed(Preprocessing, encoder.get("preprocessing"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the preprocessing. Stored files carry it, so it must never change."""
        if self.archive and self.archive.header.get("model"):
            return str(self.archive.header["model"])
        if own := self.card.own:
            return hashlib.sha256(f"{self.preprocessing}{own.sha256}".encode()).hexdigest()[:16]
        content, spec = self.weights(), self.card.encoder
        try:
            text, weights = "None", arrays_in(content)
            if spec:
                fields = {name: spec[name] for name in ("library", "name", "pooling")}
                fields |= {"preprocessing": self.preprocessing}
                fields |= {name: tuple(map(float, spec[name])) for name in ("mean", "std")}
                text = f"EncoderSpec({', '.join(f'{name}={value!r}' for name, value in fields.items())})"
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.damaged(error) from error
        digest = hashlib.sha256(text.encode())
        for name in sorted(weights):
            digest.update(weights[name])
        return digest.hexdigest()[:16]

    @property
    def lineage(self) -> "Lineage":
        """What the model was trained on."""
        from metriclab.runs.lineage import Lineage

        known = self.card.trained_on
        return Lineage.unrecorded(self.place) if known is None else self.parsed(Lineage, known)

    def files(self) -> dict[str, bytes | memoryview]:
        """What serves the model away from its run."""
        card = replace(self.card, format=FORMAT, trained_on=self.card.trained_on or asdict(self.lineage))
        files: dict[str, bytes | memoryview] = {CARD: json.dumps(asdict(card)).encode()}
        if not card.own:
            return files | {WEIGHTS: self.weights()}
        return files | {GRAPH: (graph := self.graph()).onnx, WEIGHTS_FILE: graph.weights}

    def require_built_in(self) -> None:
        if self.card.own:
            raise InputError(
                f"The model in {self.place} has parts of your own, so it runs only as an ONNX graph, on a "
                f"CPU. For PyTorch, build your network and load the run's {WEIGHTS} into it."
            )

    @property
    def caveats(self) -> list[str]:
        """What to know before comparing what it serves with its run's scores."""
        text = f"The run was scored by {self.card.distance}, but is served by cosine, which may differ."
        return [text] if self.card.distance else []

    def weights(self) -> bytes | memoryview:
        return self._checked(WEIGHTS, self.card.sha256)

    def graph(self) -> Graph:
        assert self.card.own
        if self.card.own.refusal:
            raise InputError(
                f"The model in {self.place} cannot be served, since its network cannot be exported to ONNX: "
                f"{self.card.own.refusal} Change that part, and train again with init_from={self.place}."
            )
        return Graph(*map(self._checked, (GRAPH, WEIGHTS_FILE), self.card.own.sha256))

    def parsed(self, kind: type, stored: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(stored)
        except ValidationError as error:
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> InputError:
        return InputError(f"The model in {self.place} is damaged: {' '.join(str(cause).split())[:200]}")

    def _checked(self, name: str, sha256: str | None) -> bytes | memoryview:
        try:
            content = self.read(name)
        except FileNotFoundError:
            raise InputError(f"{self.place} has no {name}. Copy it along with {CARD}.") from None
        if sha256 not in (None, hashlib.sha256(content).hexdigest()):
            raise InputError(
                f"{self.place / name} is damaged: it fails the checksum in {CARD}. Copy it again, or retrain."
            )
        return content
