"""Initial centers for clustering.

scikit-learn's k-means++ replaces the warning filters, which is not thread-safe, and SciPy's accepts
no sample weights.
"""

import numpy as np

from mdnreg._optimize import defaults
from mdnreg._utils.types import Array


def select_initial_centers(
    points: Array,
    sample_weight: Array,
    n_centers: int,
    rng: np.random.Generator,
    max_squared_distance: float = np.inf,
) -> tuple[Array, Array]:
    """Select centers among the (d, n) `points` by greedy k-means++.

    Return the (n_centers, d) centers, and each point's squared distance to the nearest one. A point
    is drawn in proportion to its weight times its squared distance, which is clipped at
    `max_squared_distance`. Centers repeat if there are too few distinct points.
    """
    squared_distances, centers = np.ones(len(sample_weight)), []
    squared_norms = np.einsum("jn,jn->n", points, points)
    for k in range(n_centers):
        cumulative = np.cumsum(sample_weight * np.minimum(squared_distances, max_squared_distance))
        n_candidates = defaults.N_CENTER_CANDIDATES if k else 1
        candidates = cumulative.searchsorted(rng.random(n_candidates) * cumulative[-1])
        candidate_distances = np.maximum(
            squared_norms[candidates, None] + squared_norms - 2 * points[:, candidates].T @ points,
            0.0,
        )
        if k:
            np.minimum(candidate_distances, squared_distances, out=candidate_distances)
        best = np.argmin(candidate_distances @ sample_weight)
        squared_distances = candidate_distances[best]
        centers.append(points[:, candidates[best]])
    return np.array(centers), squared_distances
