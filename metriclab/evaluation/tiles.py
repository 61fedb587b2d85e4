"""Distances estimated in float32, a tile at a time, with a bound on their error."""

import numpy as np

from metriclab.evaluation.blocks import blocks
from metriclab.evaluation.distances import MetricDistances, sorted_sample


class Tiles:
    """Computes tiles of `max_similarity` − distance. For most cosine data that is the bare matrix product.

    Rounding errors grow with the vectors' lengths, so other data are measured from their centre c:
    distance = a_q + a_g − (q − c)·(g − c). That keeps the bound tight even for an untrained network's
    embeddings, which all point nearly the same way.
    """

    def __init__(self, pairwise: MetricDistances) -> None:
        sample = sorted_sample(pairwise.gallery)
        self.pairwise, self.centre = pairwise, sample[len(sample) // 2].astype(np.float32)
        self.centred = pairwise.metric == "euclidean" or self.centre @ self.centre > 0.5
        self.max_similarity = 0.0 if self.centred else 1.0
        if self.centred:
            self.query_terms = self.gallery_terms = self._terms(pairwise.queries, pairwise.query_half_norms)
            if not pairwise.leave_one_out:
                self.gallery_terms = self._terms(pairwise.gallery, pairwise.gallery_half_norms)

    def similarity(self, queries: slice | np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        left = self.pairwise.queries[queries]
        # NumPy multiplies an array by itself in half the steps.
        right = left if rows is queries and self.pairwise.leave_one_out else self.pairwise.gallery[rows]
        if not self.centred:
            return left @ right.T
        tile = (left - self.centre) @ (right - self.centre).T
        tile -= self.query_terms[queries, None]
        tile -= self.gallery_terms[rows]
        return tile

    def distances(self, similarity: np.ndarray) -> np.ndarray:
        return np.maximum(self.max_similarity - similarity.astype(np.float64), 0)

    def error_bound(self, queries: np.ndarray, distances: np.ndarray) -> np.ndarray | float:
        """A bound on the error of `distances` from `queries`."""
        if not self.centred:
            return self.pairwise.error_bound(queries, distances)
        # The second term covers unit vectors that are not quite of length 1, and float64's own rounding.
        half_norms = self.query_terms[queries] + 2.0**-16 * self.pairwise.query_half_norms[queries]
        return self.pairwise.error_bound_for_norms(half_norms, distances)

    def _terms(self, vectors: np.ndarray, half_norms: np.ndarray) -> np.ndarray:
        """a = ½‖x − c‖² + h − ½‖x‖² for each row x."""
        terms = np.empty(len(vectors), np.float32)
        for part in blocks(len(vectors), 128):
            block = vectors[part].astype(np.float64)
            excess = half_norms[part] - np.vecdot(block, block) / 2
            block -= self.centre
            terms[part] = np.vecdot(block, block) / 2 + excess
        return terms
