"""The prior variance of a ridge regression that maximizes the evidence."""

from typing import NamedTuple

import numpy as np

from mdnreg._utils.types import Array


class RidgeOptimum(NamedTuple):
    """Each array has one entry for each response."""

    # The prior variance of a coefficient, over the noise variance.
    ratios: Array
    noise_variances: Array
    # log |I + ratio * gram|.
    log_determinants: Array
    # Relative to a model with no inputs.
    log_evidences: Array


def maximize_ridge_evidence(
    eigenvalues: Array,
    projections: Array,
    sums_of_squares: Array,
    min_errors: Array,
    degrees_of_freedom: float,
    ratios: Array,
) -> RidgeOptimum:
    """Choose among `ratios`, with the noise variance integrated out.

    `eigenvalues` are those of the inputs' Gram matrix. Row j of `projections` holds the products of
    response j with the inputs, in its eigenbasis. `min_errors` bound the sums of squared residuals.
    """
    products = ratios[:, None] * eigenvalues
    errors = sums_of_squares - (ratios[:, None] / (1 + products)) @ (projections**2).T
    errors = np.maximum(errors, min_errors)
    log_determinants = np.log1p(products).sum(axis=1)
    losses = degrees_of_freedom * np.log(errors / sums_of_squares) + log_determinants[:, None]
    best = losses.argmin(axis=0), np.arange(len(projections))
    return RidgeOptimum(
        ratios[best[0]],
        errors[best] / degrees_of_freedom,
        log_determinants[best[0]],
        -losses[best] / 2,
    )
