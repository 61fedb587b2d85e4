"""What a model was trained on, in its own run and in all the runs that it came from."""

import base64
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from metriclab.data.holdout import Trained
from metriclab.data.npz import read_npz
from metriclab.data.samples import Samples, factorize
from metriclab.runs.folder import RunFolder


@dataclass(frozen=True)
class Lineage:
    """`trained_on` in `model.json`. The default is that of a model that has never trained."""

    classes: tuple[str, ...] = ()
    pictures: str = ""  # their 64-bit hashes in base 64, which know a class again under another label
    # Where a run did not say what it trained on, no class is surely unseen, and these are the best bet.
    unseen_only: tuple[str, ...] | None = None

    @classmethod
    def unrecorded(cls, run: Path) -> "Lineage":
        """For a model without a record. Its `run` may still show classes that it held out."""
        folder, held_out = RunFolder(run), set()
        if folder.configured and folder.finished and not folder.config().get("init_from"):
            test = folder.embeddings_file("test")
            if test.is_file() and not folder.metrics()["test_classes_seen"]:
                held_out = set(read_npz(test, ["labels"])["labels"].tolist())
        return cls(unseen_only=tuple(sorted(held_out)))

    def after(self, labels: np.ndarray, pictures: np.ndarray) -> "Lineage":
        """This, and training on rows with these `labels` and hashes of `pictures`."""
        hashes = np.union1d(self._hashes, pictures).astype("<u8")
        classes = tuple(sorted({*self.classes, *labels.tolist()}))
        return Lineage(classes, base64.b64encode(hashes.tobytes()).decode(), self.unseen_only)

    def seen_in(self, samples: Samples, pictures: np.ndarray) -> Trained:
        """What of `samples` may have been trained on, going by labels and by the hashes of `pictures`."""
        names, classes = factorize(samples.labels)
        known = np.isin(pictures, self._hashes)
        fraction = np.bincount(classes, known) / np.bincount(classes)
        # A benchmark's standard split has a few stray duplicates, which do not make its classes seen.
        seen = np.isin(names, self.classes) | (fraction > (0.25 if samples.benchmark else 0))
        if self.unseen_only is not None:
            seen |= ~np.isin(names, self.unseen_only)
        return Trained(seen[classes], known)

    @property
    def _hashes(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.pictures), "<u8")
