"""Random latent mixtures, and reference implementations of the copula in SciPy and mpmath."""

import mpmath as mp
import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri
from scipy.stats import multivariate_normal, norm, rankdata

from mdnreg._gmcm.latent import LatentMixture


def make_random_mixture(rng, n_components, d, separation=2.0):
    factors = rng.normal(size=(n_components, d, d + 2))
    return LatentMixture(
        rng.dirichlet(np.full(n_components, 3.0)),
        separation * rng.normal(size=(n_components, d)),
        factors @ factors.mT / (d + 2),
    )


def compute_rank_uniforms(x):
    return rankdata(x, axis=0) / (len(x) + 1)


def compute_normal_scores(x):
    return ndtri(compute_rank_uniforms(x))


def compute_latent_points(weights, means, covariances, z):
    """Solve for the latent points by bisection on the log of the nearer tail."""
    scales, sides = np.sqrt(covariances.diagonal(0, 1, 2))[:, None], np.where(z > 0, -1, 1)
    quantiles = means[:, None] + scales * np.nan_to_num(z)
    low, high = quantiles.min(axis=0), quantiles.max(axis=0)
    for _ in range(60):
        y = (low + high) / 2
        tails = np.log(weights)[:, None, None] + log_ndtr(sides * (y - means[:, None]) / scales)
        is_above = sides * (np.logaddexp.reduce(tails) - log_ndtr(sides * z)) > 0
        low, high = np.where(is_above, low, y), np.where(is_above, y, high)
    return np.where(np.isnan(z), np.nan, y)


def compute_log_terms(weights, means, covariances, y):
    """Return the (K, n) logs of weight times density, over the columns that each row observes."""
    terms, is_observed = np.tile(np.log(weights)[:, None], len(y)), ~np.isnan(y)
    for pattern in np.unique(is_observed[is_observed.any(axis=1)], axis=0):
        rows = (is_observed == pattern).all(axis=1)
        for term, mean, covariance in zip(terms, means, covariances, strict=True):
            term[rows] += multivariate_normal(
                mean[pattern], covariance[pattern][:, pattern]
            ).logpdf(y[rows][:, pattern])
    return terms


def compute_log_density(weights, means, covariances, z):
    y = compute_latent_points(weights, means, covariances, z)
    scales = np.sqrt(covariances.diagonal(0, 1, 2))[:, None]
    margin_terms = np.log(weights)[:, None, None] + norm.logpdf(
        np.nan_to_num(y), means[:, None], scales
    )
    log_margins = np.where(np.isnan(y), 0.0, logsumexp(margin_terms, axis=0)).sum(axis=1)
    return logsumexp(compute_log_terms(weights, means, covariances, y), axis=0) - log_margins


def compute_exact_tail(y, weights, means, scales, side):
    """Return the mass below y if `side` is 1, or above y if it is -1. Call under `mp.workdps`."""
    kernels = zip(weights, means, scales, strict=True)
    return mp.fsum(w * mp.ncdf(side * (mp.mpf(y) - m) / s) for w, m, s in kernels)


@mp.workdps(50)
def compute_exact_log_density(weights, means, covariances, u, start):
    """Return the log density at one point u. `start` must be near its latent point."""
    y, result = [], 0
    for j, level in enumerate(map(mp.mpf, u)):
        margin = weights, means[:, j], [mp.sqrt(v) for v in covariances[:, j, j]]
        side, mass = (1, level) if level < 0.5 else (-1, 1 - level)
        y.append(
            mp.findroot(
                lambda t, margin=margin, side=side, mass=mass: mp.log(
                    compute_exact_tail(t, *margin, side) / mass
                ),
                start[j],
            )
        )
        result -= mp.log(mp.fsum(w * mp.npdf(y[j], m, s) for w, m, s in zip(*margin, strict=True)))
    joint = 0
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        offset, matrix = mp.matrix(y) - mp.matrix(mean.tolist()), mp.matrix(covariance.tolist())
        squared_distance = (offset.T * mp.lu_solve(matrix, offset))[0]
        joint += weight * mp.exp(-squared_distance / 2) / mp.sqrt(mp.det(2 * mp.pi * matrix))
    return float(result + mp.log(joint))
