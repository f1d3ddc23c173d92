"""Wide copies of a mixture's components, for tables that have a circular column.

Cutting two dependent angles leaves a few rows in the opposite corners of their square, where the
fitted components can have almost no density.
"""

import numpy as np

from mdnreg._gmcm.fitting.defaults import WIDE_COMPONENT_VARIANCE_FACTOR, WIDE_COMPONENT_WEIGHT
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.regularized.scale_mixture import ScaleMixture


def add_wide_components(latent: LatentMixture) -> LatentMixture:
    """Give each cluster a second scale, unless it has heavy tails already."""
    if latent.n_scales > 1:
        return latent
    weights = np.array([1 - WIDE_COMPONENT_WEIGHT, WIDE_COMPONENT_WEIGHT])
    scales = ScaleMixture(weights, np.array([1, WIDE_COMPONENT_VARIANCE_FACTOR]))
    expanded = scales.expand_clusters(latent.parameters)
    levels = {j: p.repeat(2, axis=0) for j, p in latent.level_probabilities.items()}
    expanded.covariances[:, list(levels), list(levels)] = 1
    return LatentMixture(*expanded, levels, n_scales=2)
