"""Proper scoring rules: the log score and the CRPS."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.metrics._cells import (
    compute_log_cell_density,
    compute_network_log_cell_density,
    compute_rounded_crps,
    is_scored_by_network,
)
from mdnreg.metrics._model_adapter import Column, ModelAdapter, concatenate_blocks, get_marginals


@default_errstate
def log_score(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    target: Column | None = None,
    resolution: Any = "auto",
) -> Array:
    """Compute the log density of each row's observation, in nats. Higher is better.

    With a resolution h, every value scores ``log(P(y - h / 2 < Y <= y + h / 2) / h)``, whether the
    probability comes from a density or from point masses. Scores at one h can therefore compare any
    models. Without a resolution, a point mass or a discrete value scores its log probability and
    any other value its log density, as in `logpdf`.

    Parameters
    ----------
    model : estimator, Pipeline, fitted search or distribution
    X : array_like of shape (n, d)
    y : array_like of shape (n,) or (n, c)
    target : int or str, optional
        One of several targets, or the column that a GMCM predicts from the others.
    resolution : float, one entry per target, "auto" or None
        The spacing that y was rounded to. "auto" is the one that the model found in training, if
        any. For a discrete target, that is the spacing of its values.

    Returns
    -------
    ndarray of shape (n,)
        Several targets are scored jointly.

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> narrow = Mixture(1.0, means=3.0, scales=0.001)
    >>> log_score(narrow, [3.0]).round(2), log_score(narrow, [3.0], resolution=1)
    (array([5.99]), array([0.]))
    """
    adapter = ModelAdapter(model, target)
    resolutions = adapter.get_resolutions(resolution)
    if is_scored_by_network(adapter, resolutions):
        return np.concatenate(
            [
                compute_network_log_cell_density(adapter.model, features, observed, resolutions)
                for features, observed in adapter.iterate_network_blocks(X, y)
            ]
        )
    return np.concatenate(
        [
            compute_log_cell_density(distribution, observed, resolutions)
            for distribution, observed in adapter.iterate_blocks(X, y)
        ]
    )


@default_errstate
def crps(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    target: Column | None = None,
    resolution: Any = "auto",
) -> Array:
    """Compute each row's continuous ranked probability score, ``E|Y - y| - E|Y - Y'| / 2``.

    Lower is better, and the units are those of y. Between angles, distance is measured along the
    shorter arc. If y is rounded, so are Y and Y'. The parameters are those of `log_score`.

    Returns
    -------
    ndarray of shape (n,), or (n, c) with c targets

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> crps(Mixture(1.0, means=355.0, scales=0.01, period=360), [5.0]).round(1)
    array([10.])
    """
    adapter = ModelAdapter(model, target)
    resolutions = adapter.get_resolutions(resolution)
    return concatenate_blocks(
        list(
            map(
                compute_rounded_crps,
                get_marginals(distribution),
                observed.T,
                resolutions,
                strict=True,
            )
        )
        for distribution, observed in adapter.iterate_blocks(X, y)
    )
