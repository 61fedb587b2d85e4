"""A saved model's files, read without torch. None of them can name code to run.

`model.json` describes the model, `model.safetensors` holds its weights, and `graph.onnx` is all of it as an
ONNX graph.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from metriclab.data.transforms import Preprocessing
from metriclab.errors import InputError
from metriclab.runs.lineage import Lineage
from metriclab.storage import require_format

FORMAT = 2
CARD, WEIGHTS, GRAPH = "model.json", "model.safetensors", "graph.onnx"


@dataclass(frozen=True)
class Own:
    """A model with parts of the user's own, which only its graph can run."""

    shape: tuple[int, ...]  # of one input
    dtype: str
    sha256: str | None  # of the graph
    refusal: str | None  # why there is no graph


@dataclass(frozen=True)
class Card:
    """What `model.json` holds. Format 1 ends with `dim`."""

    format: int
    encoder: dict[str, Any] | None  # an `EncoderSpec`, if the model takes photos
    width: int  # of the head's input
    dim: int | None  # of its output, if it has a projection
    sha256: str | None = None  # of the weights
    trained_on: Lineage | None = None
    own: Own | None = None
    distance: str | None = None  # what the run was scored by, if that ranks otherwise than the cosine


@dataclass(frozen=True)
class StoredModel:
    """The model in a run's folder or in an index, whose files `read` gives by name."""

    place: Path
    read: Callable[[str], bytes]

    @classmethod
    def at(cls, folder: Path) -> Self:
        if not (folder / CARD).is_file():
            raise InputError(f"{folder} holds no model.json. Give the folder of a finished run.")
        return cls(folder, lambda name: (folder / name).read_bytes())

    @cached_property
    def card(self) -> Card:
        try:
            stored = json.loads(self.read(CARD))
        except ValueError as error:
            raise self.damaged(error) from error
        require_format(stored.get("format") if isinstance(stored, dict) else None, FORMAT, self.place / CARD)
        return self.parsed(Card, stored)

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        encoder = self.card.encoder
        return None if encoder is None else self.parsed(Preprocessing, encoder.get("preprocessing"))

    @property
    def lineage(self) -> Lineage:
        """What the model was trained on."""
        return self.card.trained_on or Lineage.unrecorded(self.place)

    def weights(self) -> bytes:
        return self._checked(WEIGHTS, self.card.sha256)

    def graph(self) -> bytes:
        assert self.card.own
        if self.card.own.refusal:
            raise InputError(
                f"The model in {self.place} cannot be served, since its network cannot be exported to ONNX: "
                f"{self.card.own.refusal} Change that part, and train again with init_from={self.place}."
            )
        return self._checked(GRAPH, self.card.own.sha256)

    def parsed(self, kind: type, stored: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(stored)
        except ValidationError as error:
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> InputError:
        return InputError(f"The model in {self.place} is damaged: {' '.join(str(cause).split())[:200]}")

    def _checked(self, name: str, sha256: str | None) -> bytes:
        try:
            content = self.read(name)
        except FileNotFoundError:
            raise InputError(f"{self.place} has no {name}. Copy it along with {CARD}.") from None
        if sha256 not in (None, hashlib.sha256(content).hexdigest()):
            raise InputError(
                f"{self.place / name} is damaged: it fails the checksum in {CARD}. Copy it again, or retrain."
            )
        return content
