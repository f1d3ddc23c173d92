"""Plots of a network's training history and feature relevance."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from mdnreg._utils.checks import check_choice, check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.metrics._model_adapter import get_input_names, unwrap_model
from mdnreg.plot._common import MODEL_COLOR, REFERENCE_COLOR, add_legend, get_or_create_axes

AXIS_LABELS = {
    "log_evidence": "log evidence",
    "validation_nll": "held-out negative log-likelihood",
    "nll": "mean negative log-likelihood",
    "gamma": "gamma (determined weights)",
    "alpha": "alpha (prior precision)",
}
# The number of features whose alphas have their own colour and legend entry.
MAX_LABELED_FEATURES = 8


@default_errstate
def history(model: Any, quantity: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot one quantity of `history_` against the training step.

    Parameters
    ----------
    model : MDN or FixedKernelMDN, or a Pipeline or fitted search that ends in one
    quantity : {"log_evidence", "alpha", "gamma", "nll", "validation_nll"}, optional
        By default the evidence, or a likelihood if the model has none. An `MDN` has an alpha for
        each feature, which becomes large if the feature is pruned. The eight most relevant
        features are labelled, and the others are grey.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg import MDN
    >>> from mdnreg.datasets import make_inverse_sine
    >>> ax = history(MDN().fit(*make_inverse_sine(100, rng=0)), "gamma", ax=Figure().add_subplot())
    """
    estimator = _get_fitted_estimator(model, "history_", "an MDN or a FixedKernelMDN")
    recorded = [
        key for key in AXIS_LABELS if np.isfinite(estimator.history_.get(key, np.nan)).any()
    ]
    quantity = check_choice("quantity", recorded[0] if quantity is None else quantity, recorded)
    iterations, values = estimator.history_["iteration"], estimator.history_[quantity]
    ax = get_or_create_axes(ax)
    if values.ndim == 1:
        ax.plot(iterations, values, marker=".")
    else:
        _draw_group_histories(ax, estimator, get_input_names(model), iterations, values)
    ax.set(xlabel="step", ylabel=AXIS_LABELS[quantity])
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if quantity == "alpha" and 0 < 10 * values.min() < values.max():
        ax.set_yscale("log")
    return ax


@default_errstate
def relevance(model: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Plot a bar chart of an `MDN`'s `feature_relevance_`, for the `most` relevant features.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg import MDN
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> ax = relevance(MDN().fit(X[:, :2], 5 * X[:, 1] + X[:, 2]), ax=Figure().add_subplot())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['x1', 'x0']
    """
    relevances = _get_fitted_estimator(model, "feature_relevance_", "an MDN").feature_relevance_
    n_bars = check_number("most", most, 1, integer=True)
    order = np.argsort(-relevances, kind="stable")[:n_bars]
    names, ax = get_input_names(model), get_or_create_axes(ax)
    bars = ax.barh(range(len(order)), relevances[order], color=MODEL_COLOR)
    ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [names[j] for j in order])
    ax.set(xlabel="fraction of the relevance", ylim=(len(order) - 0.4, -0.6), xmargin=0.2)
    return ax


def _draw_group_histories(
    ax: Axes, estimator: Any, feature_names: list[str], iterations: Array, values: Array
) -> None:
    """Draw the columns of `values`, one per prior group, and label the most relevant features."""
    histories = dict(zip(estimator.alpha_groups_, values.T, strict=True))
    for j in np.argsort(-estimator.feature_relevance_, kind="stable")[:MAX_LABELED_FEATURES]:
        if f"feature {j}" in histories:
            ax.plot(iterations, histories.pop(f"feature {j}"), label=feature_names[j], zorder=3)
    for label, style, is_feature in ("other features", "-", True), ("other weights", ":", False):
        unlabeled = [
            series
            for group, series in histories.items()
            if group.startswith("feature") == is_feature
        ]
        if unlabeled:
            lines = ax.plot(
                iterations, np.transpose(unlabeled), style, color=REFERENCE_COLOR, linewidth=1
            )
            lines[0].set_label(label)
    add_legend(ax, ncols=2)


def _get_fitted_estimator(model: Any, attribute: str, expected_type: str) -> Any:
    """Return the final estimator of `model`, which must be fitted and have `attribute`."""
    _, estimator = unwrap_model(model)
    check_is_fitted(estimator)
    if not hasattr(estimator, attribute):
        raise TypeError(
            f"model must be {expected_type}: {type(estimator).__name__} has no {attribute}."
        )
    return estimator
