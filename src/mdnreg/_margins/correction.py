"""A monotone correction of a column's transform, after which a model's marginal follows the data.

Let G be the model's average cdf, and u = G(y) for the observed values. If the model is right, u is
uniform. Otherwise u has a density r and a cdf R, and replacing y by G^-1(R(G(y))) before the
transform multiplies the average density by r. The cosine coefficients of r are shrunk towards 0, by
a prior variance that the evidence sets for each band of frequencies.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.fft import dct, idct
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from mdnreg._margins import defaults
from mdnreg._margins.table import TableMargin
from mdnreg._utils.types import Array

# The first frequency of each band, and the end of the last. Higher ones measure only the noise.
BAND_EDGES = np.r_[1, np.rint(np.exp2(np.arange(3, 8.1, 0.5)))].astype(np.intp)


@dataclass(frozen=True)
class DensityRatio:
    """The shrunk cosine coefficients of r, the log evidence against r = 1, and their freedom."""

    coefficients: Array
    log_evidence: float
    # The expected amount by which the training log likelihood exceeds that of new rows, in nats.
    optimism: float

    def evaluate(self, u: Array) -> tuple[Array, Array]:
        """Return R(u) and r(u)."""
        density = idct(self.coefficients, norm="ortho") * np.sqrt(len(self.coefficients))
        density = np.maximum(density, defaults.MIN_DENSITY_RATIO)
        density /= density.mean()
        edges = np.linspace(0, 1, len(density) + 1)
        cumulative = np.r_[0, density.cumsum()] / len(density)
        return np.interp(u, edges, cumulative), np.interp(u, (edges[1:] + edges[:-1]) / 2, density)


def estimate_density_ratio(u: Array, sample_weight: Array, noise_factor: float = 1) -> DensityRatio:
    """Estimate the density of `u` on [0, 1]. `noise_factor` multiplies the sampling variance."""
    n_bins, weight_sum = defaults.N_RATIO_BINS, sample_weight.sum()
    counts = np.bincount(np.clip(u * n_bins, 0, n_bins - 1).astype(np.intp), sample_weight, n_bins)
    coefficients = dct(counts / weight_sum, norm="ortho") * np.sqrt(n_bins)
    # Repeated rows and unequal weights raise the noise at every frequency.
    noise = max(noise_factor / weight_sum, np.mean(coefficients[n_bins // 4 :] ** 2))
    factors, log_evidence = np.r_[1.0, np.zeros(n_bins - 1)], 0.0
    for start, stop in pairwise(BAND_EDGES):
        power = max(np.mean(coefficients[start:stop] ** 2) / noise, 1.0)
        gain = (stop - start) / 2 * (power - 1 - np.log(power))
        factors[start:stop] = 1 - 1 / power
        log_evidence += max(gain - defaults.BAND_PENALTY, 0.0)
    return DensityRatio(
        factors * coefficients, log_evidence, factors[1:].sum() * noise * weight_sum
    )


def measure_roughness(latent: Array, sample_weight: Array, tail_weight: float) -> float:
    """Return the log evidence that sorted `latent` values do not follow a smooth density.

    That density is a spline through a few normal scores. `tail_weight` was cut from each end.
    """
    cumulative = tail_weight + sample_weight.cumsum() - sample_weight / 2
    levels = cumulative / (sample_weight.sum() + 2 * tail_weight)
    scores = np.linspace(ndtri(levels[0]), ndtri(levels[-1]), defaults.N_SMOOTH_KNOTS)
    knots = np.interp(ndtr(scores), levels, latent)
    if not (np.diff(knots) > 0).all():
        return np.inf
    u = ndtr(PchipInterpolator(knots, scores)(latent))
    return estimate_density_ratio((u - u[0]) / (u[-1] - u[0]), sample_weight).log_evidence


def correct_table(table: TableMargin, nodes: Array, u: Array, ratio: DensityRatio) -> TableMargin:
    """Return `table` with the correction between the first and the last of increasing `nodes`.

    `u` is G at the nodes, rescaled to increase from 0 to 1. No point mass may lie among them.
    """
    latent, log_derivatives = table.forward(nodes)
    quantile_function = PchipInterpolator(u, latent)
    levels, ratios = (values[1:-1] for values in ratio.evaluate(u))
    derivatives = np.exp(log_derivatives) * table.scale
    latent[1:-1] = quantile_function(levels)
    derivatives[1:-1] *= ratios * quantile_function(levels, 1) / quantile_function(u[1:-1], 1)
    knots = (nodes - table.location) / table.scale
    existing = np.array([table.standardized_knots, table.normal_scores, table.derivatives])
    knots, latent, derivatives = np.hstack(
        [
            existing[:, existing[0] < knots[0]],
            [knots, latent, derivatives],
            existing[:, existing[0] > knots[-1]],
        ]
    )
    return replace(table, standardized_knots=knots, normal_scores=latent, derivatives=derivatives)
