"""Make an index, or bring one up to date."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from metriclab.errors import InputError
from metriclab.outputs import output_file
from metriclab.paths import is_npz
from metriclab.range_checks import require_count
from metriclab.serving.codes import Codec, checked_dim
from metriclab.serving.compression_loss import describe_cost
from metriclab.serving.embeddings import Embeddings, HeldOut
from metriclab.serving.entries import FILE, SOURCE, Entry, path_under
from metriclab.serving.index_file import INDEX, IndexFile
from metriclab.serving.int8 import cost_of_int8
from metriclab.serving.ivf import EXACT_UP_TO
from metriclab.serving.journal import open_journal
from metriclab.serving.model import Model
from metriclab.serving.writing import Contents, write_index, write_lock

if TYPE_CHECKING:
    from metriclab.data.samples import Samples

_MEASURED = 2000  # of the index's own photos, that a cost is measured on if the run has no held-out ones
_FREELY_DROPPED = 20  # more, if they are over half of the index, look like a mistake


@dataclass(frozen=True)
class Changes:
    """What `update_index` did, in numbers of photos.

    Attributes:
        added: Those that the index did not hold.
        changed: Those whose pixels or label changed.
        removed: Those that are no longer in the source.
        unchanged: Those that stayed as they were.
        embedded: Those that went through the model. One that was only renamed, moved or copied does not.
        skipped: Each photo that cannot be used, and why.
        unreachable: The paths of those that were kept as they were, since their drive is away or they could
            not be read.
    """

    added: int
    changed: int
    removed: int
    unchanged: int
    embedded: int
    skipped: tuple[str, ...]
    unreachable: tuple[str, ...]


def update_index(
    model: Model,
    images: "str | Path | Samples | Embeddings",
    path: str | Path,
    *,
    rebuild: bool = False,
    prune: bool = False,
    exact_up_to: int = EXACT_UP_TO,
    dim: int | None = None,
    codes: str | None = None,
) -> Changes:
    """Make an index of some images, or bring one up to date by embedding only what has changed.

    Whatever happens, the file is either the old index or the new one, and an interrupted update goes on from
    where it stopped. What `Index.add` and `Index.remove` did stays so.

    Args:
        model: What `load` returned.
        images: A folder or CSV of photos, what `Model.read` returned, or the model's `Embeddings` or their
            file.
        path: The index file to create or update.
        rebuild: Start afresh, even if the index is damaged or another model's. The default is False.
        prune: Drop photos even if they are only out of reach, or are most of the index. The default is False.
        exact_up_to: A gallery of more photos is searched approximately, by FAISS's IVF index. The default is
            50,000. Up to 1,000 photos are always searched exactly.
        dim: Keep only this many dimensions, by PCA. The default is all, or what the index has.
        codes: How each dimension is stored: "float32", "int8" or "binary". The default is the index's own,
            or "float32".

    Returns:
        The numbers of photos that were added, changed and removed, and those that could not be read.

    Raises:
        InputError: No image can be used; the file is damaged, another model's or no index; most of its
            photos would be dropped; or another process is updating it.
    """
    from metriclab.serving.sync import Synchronised, synchronise

    require_count("exact_up_to", exact_up_to, 0)
    checked_dim(model.dim, dim, codes or "float32")
    path = output_file(path, INDEX)
    with write_lock(path):
        stored = None if rebuild or not (path.exists() and path.stat().st_size) else IndexFile(path)
        old = Contents(Codec("float32", model.dim), [], np.empty((0, model.dim), np.float32))
        if stored:
            model, old = _model_for(stored, model, dim, codes), Contents.of(stored)
        source = _source(model, images)
        root = None if isinstance(source, Embeddings) else source.root
        old = _rebased(old, root)
        rows = _not_removed(source.paths, old)
        with open_journal(path, model) as journal:
            if isinstance(source, Embeddings):
                entries = list(map(Entry, source.paths[rows].tolist(), source.labels[rows].tolist()))
                vectors = old.codec.encode(model.require_own(source)[rows])
                found = Synchronised(replace(old, entries=entries, codes=vectors, root=None, mounts=()))
            else:
                found = synchronise(model, source.take(rows), old, prune, journal)
            new = replace(_with_added(found.contents, old), columns=model.data_settings)
            if not prune:
                _refuse_mass_removal(old, new, path)
            counts = _counts(old, new)
            if model.precision == "int8" and not stored:
                new = replace(
                    new, costs=(cost_of_int8(model, None if isinstance(source, Embeddings) else source),)
                )
            if new.codec.is_lossless:
                new = _compressed(new, model, dim, codes or "float32")
            write_index(path, model, new, exact_up_to, stored)
    return Changes(*counts, found.embedded, found.skipped, found.unreachable)


def _model_for(stored: IndexFile, model: Model, dim: int | None, codes: str | None) -> Model:
    """What to update `stored` with. One in int8 goes on with its own graph."""
    codec, again = stored.codec, "Choose another output, or embed everything again with --rebuild."
    if stored.stored.fingerprint != model.fingerprint:
        raise InputError(
            f"{stored.path} holds vectors from another model, not comparable with this one's. {again}"
        )
    if not codec.is_lossless and (dim or codec.dim, codes or codec.codes) != (codec.dim, codec.codes):
        raise InputError(f"{stored.path} holds only {codec}, from which no other form can be made. {again}")
    if stored.header.precision == "int8":
        own = stored.model("cpu", "int8")
        own.data_settings = model.data_settings
        return own
    if model.precision == "int8":
        raise InputError(f"{stored.path} was not embedded in int8. {again}")
    return model


def _source(model: Model, images: "str | Path | Samples | Embeddings") -> "Samples | Embeddings":
    if isinstance(images, str | Path):
        images = model.embeddings_in(images) if is_npz(images) else model.read(images)
    if isinstance(images, Embeddings) or images.vectors is None:
        return images
    return model.embed_collection(images)


def _rebased(old: Contents, root: Path | None) -> Contents:
    """`old`, with the paths of what was added or removed as a source under another `root` would give them."""
    if old.root == root or not (old.root is None or old.root.exists()):
        return old

    def moved(path: str) -> str:
        return path_under(root, Path(old.root or "", path)) if old.root or Path(path).is_absolute() else path

    entries = [e._replace(path=moved(e.path)) if e.origin == FILE else e for e in old.entries]
    return replace(old, entries=entries, removed=old.removed | set(map(moved, old.removed)))


def _not_removed(paths: np.ndarray, old: Contents) -> np.ndarray | slice:
    if not old.removed:
        return slice(None)
    if not (rows := np.flatnonzero([path not in old.removed for path in paths.tolist()])).size:
        raise InputError(
            "Every photo of the source was removed from this index. --rebuild takes them in again."
        )
    return rows


def _with_added(new: Contents, old: Contents) -> Contents:
    """What was added stays. If the source lists it too, it follows its file, and keeps its label."""
    if not (added := {(e.path, e.box): row for row, e in enumerate(old.entries) if e.origin != SOURCE}):
        return new
    entries = list(new.entries)
    for at, entry in enumerate(entries):
        if (row := added.pop((entry.path, entry.box), None)) is not None:
            entries[at] = entry._replace(
                label=old.entries[row].label or entry.label, origin=old.entries[row].origin
            )
    entries += [old.entries[row] for row in added.values()]
    return replace(new, entries=entries, codes=np.concatenate([new.codes, old.codes[list(added.values())]]))


def _compressed(whole: Contents, model: Model, dim: int | None, codes: str) -> Contents:
    """A few photos would choose the dimensions badly for those to come, so the run's test photos help."""
    from metriclab.data.samples import balanced_subset, factorize

    test, vectors = model.held_out("test"), whole.codes
    few = len(vectors) < _MEASURED
    codec = Codec.fit(np.concatenate([vectors, test.vectors]) if test and few else vectors, dim, codes)
    if codec.is_lossless:
        return whole
    photos, source = model.held_out("val") or test, "held-out photos"
    if not photos:
        labels = np.array([entry.label for entry in whole.entries])
        rows = balanced_subset(factorize(labels)[1], _MEASURED, per_turn=20)
        photos, source = HeldOut(vectors[rows], labels[rows]), "of the index's photos"
    sides = codec.query(photos.vectors), codec.decode(codec.encode(photos.vectors))
    cost = describe_cost(str(codec), photos.vectors, *sides, photos.labels, source)
    return replace(whole, codec=codec, codes=codec.encode(vectors), costs=(*whole.costs, cost))


def _refuse_mass_removal(old: Contents, new: Contents, path: Path) -> None:
    paths, digests = {entry.path for entry in new.entries}, {entry.digest for entry in new.entries} - {""}
    lost = sum(entry.path not in paths and entry.digest not in digests for entry in old.entries)
    if lost > max(_FREELY_DROPPED, len(old.entries) / 2):
        raise InputError(
            f"{lost:,} of the {len(old.entries):,} photos in {path} are not in the source, so it was left "
            "as it is. Check the path and the drives, or drop them with --prune."
        )


def _counts(old: Contents, new: Contents) -> tuple[int, int, int, int]:
    """Added, changed, removed and unchanged."""
    before = {(entry.path, entry.box): row for row, entry in enumerate(old.entries)}
    pairs = [(row, before.get((entry.path, entry.box))) for row, entry in enumerate(new.entries)]
    stayed = [(row, was) for row, was in pairs if was is not None]
    unchanged = sum(
        new.entries[row].label == old.entries[was].label
        and new.codes[row].tobytes() == old.codes[was].tobytes()
        for row, was in stayed
    )
    removed = len(before) - len({was for _, was in stayed})
    added, changed = len(pairs) - len(stayed), len(stayed) - unchanged
    return added, changed, removed, unchanged
