"""The irreproducible discovery rate of Li, Brown, Huang and Bickel (2011)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._gmcm.copula import warn_not_converged
from mdnreg._gmcm.fitting.defaults import IDR_MIN_ROWS
from mdnreg._gmcm.fitting.ranks import RankedColumn, find_point_mass_scores
from mdnreg._gmcm.fitting.reproducibility import fit_reproducibility
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._utils import arrays
from mdnreg._utils.checks import check_n_threads
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import require_at_most
from mdnreg._utils.parallel import serial_blas, start_workers
from mdnreg._utils.types import Array, Mask

# Time grows with the square of the replicates. With this many, 1,000 rows take up to ten seconds.
MAX_REPLICATES = 100


@dataclass(frozen=True, eq=False)
class Reproducibility:
    """The result of `idr`.

    Attributes
    ----------
    local_idr : ndarray of shape (n,)
        The probability that each row is irreproducible.
    idr : ndarray of shape (n,)
        The mean `local_idr` of the rows that are at least as reproducible as this one. Selecting
        ``idr < 0.05`` gives a set of which under 5% is expected to be irreproducible.
    null_weight : float
        The fraction of the fitted rows that are irreproducible.
    mean, std, correlation : float
        The parameters of the reproducible component, on the scale where the null is standard
        normal. They are NaN if the replicates agree no better than chance; every row is then
        irreproducible.
    log_likelihood : float
        The log density of the copula, summed over the fitted rows.
    """

    local_idr: Array
    idr: Array
    null_weight: float
    mean: float
    std: float
    correlation: float
    log_likelihood: float


@default_errstate
def idr(
    scores: ArrayLike, *, higher_is_stronger: bool, n_threads: int | None = None
) -> Reproducibility:
    """Find the rows whose scores are strong and agree across replicated experiments.

    The ranks are fitted by a copula of two components: independent noise, and a signal with a
    higher mean and a positive correlation, which are the same in every replicate.

    Ties are no evidence. A tie at the weakest score, or one that is too large for rounding to
    explain, is a point mass. Its rows are left out of the ranking and the fit. They are then scored
    against the other rows, and a point mass can only raise their `local_idr`, which is 1 for a row
    that has no other score. Ties from rounding get their average rank. In rounded scores, a tie at
    the strongest value is attributed to rounding unless its size exceeds the square of the sizes
    of the adjacent ties, because a real signal also produces such a tie.

    Parameters
    ----------
    scores : array_like of shape (n, replicates)
        From 2 to 100 columns. Only their ranks matter. NaN is missing.
    higher_is_stronger : bool
        False for p-values. There is no default, since the wrong direction also gives a fit.
    n_threads : int, optional
        The default is every available core. Results do not depend on it.

    Returns
    -------
    Reproducibility
        With `local_idr`, `idr`, `null_weight`, `mean`, `std`, `correlation` and `log_likelihood`.

    Examples
    --------
    >>> from mdnreg import idr
    >>> rng = np.random.default_rng(0)
    >>> scores = rng.normal(size=(5000, 2))
    >>> scores[:1000] = 3 + 0.5 * scores[:1000] + rng.normal(size=(1000, 1))
    >>> result = idr(scores, higher_is_stronger=True)
    >>> round(result.null_weight, 1), round(result.correlation, 1)
    (0.8, 0.8)
    """
    if not isinstance(higher_is_stronger, bool | np.bool_):
        raise TypeError(f"higher_is_stronger must be True or False, not {higher_is_stronger!r}.")
    values, n_threads = arrays.as_float_array("scores", scores), check_n_threads(n_threads)
    if values.ndim != 2 or len(values) < IDR_MIN_ROWS or values.shape[1] < 2:
        raise ValueError(
            f"scores must have at least {IDR_MIN_ROWS} rows, and a column for each of two or more "
            f"replicates, but has shape {values.shape}."
        )
    require_at_most(
        values.shape[1], MAX_REPLICATES, "idr", "columns of scores", "Use fewer replicates."
    )
    arrays.find_columns_with_missing("scores", scores, values)
    arrays.require_variation("scores", scores, values)
    columns = [RankedColumn.from_scores(x) for x in (values if higher_is_stronger else -values).T]
    is_point_mass = find_point_mass_scores(columns)
    is_fitted = ~is_point_mass.any(axis=1)
    z = np.column_stack([column.compute_normal_scores(is_fitted) for column in columns])
    with start_workers(n_threads) as workers, serial_blas:
        fit = fit_reproducibility(z if is_fitted.all() else z[is_fitted], workers)
    if fit is None:
        return Reproducibility(np.ones(len(z)), np.ones(len(z)), 1.0, np.nan, np.nan, np.nan, 0.0)
    if not fit.converged:
        warn_not_converged("idr has not converged: the replicates may share little signal.")
    local_idr = _compute_local_idr(fit.latent, z, is_point_mass, n_threads)
    ordered = np.sort(local_idr)
    n_selected = ordered.searchsorted(local_idr, side="right")
    signal_covariance = fit.latent.covariances[1]
    return Reproducibility(
        local_idr=local_idr,
        idr=np.cumsum(ordered)[n_selected - 1] / n_selected,
        null_weight=float(fit.latent.weights[0]),
        mean=float(fit.latent.means[1, 0]),
        std=float(np.sqrt(signal_covariance[0, 0])),
        correlation=float(signal_covariance[0, 1] / signal_covariance[0, 0]),
        log_likelihood=fit.log_likelihood,
    )


def _compute_local_idr(
    mixture: LatentMixture, z: Array, is_point_mass: Mask, n_threads: int | None
) -> Array:
    """Return each row's null probability, which a score in a point mass can raise but not lower."""
    local_idr = mixture.compute_responsibilities(z, n_threads)[:, 0].copy()
    if is_point_mass.any():
        rows = np.flatnonzero(is_point_mass.any(axis=1))
        remaining_scores = np.where(is_point_mass[rows], np.nan, z[rows])
        null_probabilities = mixture.compute_responsibilities(remaining_scores, n_threads)[:, 0]
        null_probabilities[np.isnan(remaining_scores).all(axis=1)] = 1.0
        local_idr[rows] = np.maximum(local_idr[rows], null_probabilities)
    return local_idr
