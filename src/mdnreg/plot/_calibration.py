"""Calibration plots."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.stats import binom

from mdnreg import metrics
from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.checks import check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.metrics._calibration import Region
from mdnreg.metrics._model_adapter import Column, ModelAdapter, count_rows
from mdnreg.plot._common import REFERENCE_COLOR, add_legend, get_or_create_axes

COVERAGE_LEVELS = np.r_[0.05, np.arange(1, 10) / 10, 0.95, 0.99]
# With more trials, the sampling band is too narrow to be visible.
MAX_BINOMIAL_TRIALS = 1e9


@default_errstate
def pit_histogram(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    bins: int = 20,
    sample_weight: ArrayLike | None = None,
    target: Column | None = None,
    resolution: Any = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of `metrics.pit` for each target, which is flat if the model is calibrated.

    A U shape means that the densities are too narrow, a central maximum that they are too wide,
    and a trend that they are biased. For a calibrated model, 95% of the bins lie inside the grey
    band. Use held-out rows. The parameters are those of `metrics.coverage`, with the number of
    `bins`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import Mixture
    >>> y = np.random.default_rng(0).normal(size=1000)
    >>> ax = pit_histogram(Mixture(1.0, 0.0, 0.8), y, ax=Figure().add_subplot())
    """
    edges = np.linspace(0, 1, check_number("bins", bins, 1, integer=True) + 1)
    u = metrics.pit(model, X, y, target=target, resolution=resolution, rng=0)
    names, weights = (
        ModelAdapter(model, target).target_names,
        as_sample_weight(sample_weight, len(u)),
    )
    ax = get_or_create_axes(ax)
    for name, values in zip(names, u.reshape(len(u), -1).T, strict=True):
        densities = np.histogram(values, edges, weights=weights, density=True)[0]
        ax.stairs(densities, edges, baseline=None, linewidth=2, label=name, zorder=3)
    low, high = bins * _compute_binomial_interval(weights, 1 / bins)
    ax.axhspan(low, high, color=REFERENCE_COLOR, alpha=0.25, linewidth=0, label="chance")
    ax.axhline(1, color=REFERENCE_COLOR, linewidth=1)
    ax.set(xlabel="probability below the observed value (PIT)", ylabel="density", xlim=(0, 1))
    ax.set_ylim(0, max(2, 1.1 * ax.dataLim.y1))
    add_legend(ax)
    return ax


@default_errstate
def coverage_curve(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    region: Region = "central",
    sample_weight: ArrayLike | None = None,
    target: Column | None = None,
    resolution: Any = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Plot `metrics.coverage` against its level for each target.

    A calibrated model follows the diagonal, and at each level lies inside the grey band with
    probability 95%. Below the diagonal, the regions are too small. The parameters are those of
    `metrics.coverage`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import Mixture
    >>> y = np.random.default_rng(0).normal(size=1000)
    >>> ax = coverage_curve(Mixture(1.0, 0.0, 0.8), y, ax=Figure().add_subplot())
    """
    options = {"sample_weight": sample_weight, "target": target, "resolution": resolution}
    coverages = metrics.coverage(model, X, y, level=COVERAGE_LEVELS, region=region, **options)
    adapter, ax = ModelAdapter(model, target), get_or_create_axes(ax)
    for name, values in zip(
        adapter.target_names, coverages.reshape(len(COVERAGE_LEVELS), -1).T, strict=True
    ):
        ax.plot(COVERAGE_LEVELS, values, marker=".", label=name, zorder=3)
    weights = as_sample_weight(sample_weight, count_rows(X))
    levels = np.linspace(0, 1, 101)
    band = _compute_binomial_interval(weights, levels[:, None]).T
    ax.fill_between(levels, *band, color=REFERENCE_COLOR, alpha=0.25, linewidth=0, label="chance")
    ax.plot([0, 1], [0, 1], color=REFERENCE_COLOR, linewidth=1)
    region_name = "highest-density region" if region == "hdr" else "central interval"
    ax.set(xlabel=f"probability in the {region_name}", ylabel="observed coverage")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    add_legend(ax, loc="upper left")
    return ax


def _compute_binomial_interval(sample_weight: Array, probability: Any) -> Array:
    """Return the central 95% interval of a binomial proportion in `sample_weight.sum()` trials."""
    n_trials = np.clip(sample_weight.sum().round(), 1, MAX_BINOMIAL_TRIALS)
    return binom.ppf([0.025, 0.975], n_trials, probability) / n_trials
