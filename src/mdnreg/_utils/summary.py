"""Short text summaries of fitted estimators."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series
from sklearn.utils.validation import check_is_fitted

from mdnreg._utils.scipy_distributions import format_scipy_name

# Longer lists are truncated, so that each entry of a summary fits on about one line.
MAX_LISTED_ITEMS = 6
# A smaller design effect is rounding error.
MIN_LISTED_DESIGN_EFFECT = 1 + 1e-6
COLUMN_LABELS = "Period", "Bounds", "Discrete", "Rounding", "Point masses"

# The items that one column contributes to each line of COLUMN_LABELS.
type Description = dict[str, list[str]]


class Summary(str):
    """A string whose `repr` is its text, so that an interactive prompt displays it unquoted."""

    def __repr__(self) -> str:
        return str(self)


def get_feature_names(model: Any) -> list[str]:
    """Return `feature_names_in_`, or scikit-learn's default names x0, x1, ... if it is unset."""
    default_names = [f"x{index}" for index in range(model.n_features_in_)]
    return list(getattr(model, "feature_names_in_", default_names))


def get_target_names(model: Any) -> list[str]:
    """Return `target_names_in_`, or the default names y, or y0, y1, ..., if it is unset."""
    n_targets = model.n_targets_
    default_names = ["y"] if n_targets == 1 else [f"y{index}" for index in range(n_targets)]
    return list(getattr(model, "target_names_in_", default_names))


def summarize_mdn(model: Any) -> Summary:
    check_is_fitted(model)
    layer_sizes = dict.fromkeys("-".join(map(str, sizes)) for sizes in model.n_hidden_)
    ranked_features = sorted(
        zip(model.feature_relevance_, get_feature_names(model), strict=True),
        key=lambda pair: -pair[0],
    )
    lines = {
        "Networks": f"{model.n_networks_}, with {_format_range(model.n_kernels_)} kernels and "
        f"hidden layers of {' or '.join(layer_sizes)}"
    }
    if _get_periods(model).count(None) > 1:
        lines["Covariance"] = model.covariance_
    if model.information_gain_ == 0:
        lines["Gain"] = "none over the unconditional density, so no feature is relevant"
    elif model.information_gain_ > 0:
        lines["Gain"] = f"{model.information_gain_:.2g} nats per row over the unconditional density"
    if len(ranked_features) > 1 and model.feature_relevance_.any():
        lines["Relevance"] = format_list(
            f"{name} {relevance:.0%}" for relevance, name in ranked_features
        )
    return _build_mdn_summary(model, lines, f"{_format_range(model.n_weights_)} a network")


def summarize_fixed_kernel_mdn(model: Any) -> Summary:
    check_is_fitted(model)
    grid_shape = " by ".join(map(str, np.atleast_1d(model.n_kernels_)))
    smoothness = " by ".join(f"{value:.3g}" for value in np.atleast_1d(model.kernel_smoothness_))
    inputs = "whitened" if model.whiten_ else "standardised"
    if model.supervised_metric_:
        inputs = "relevance-weighted"
    lines = {
        "Kernels": f"{grid_shape}, with smoothness {smoothness}",
        "Basis": f"{model.n_centers_} centres of width {model.basis_width_:.3g} on {inputs} inputs",
    }
    return _build_mdn_summary(model, lines, f"{model.n_weights_:,}")


def summarize_gmcm(model: Any, data_lines: dict[str, str], fit_lines: dict[str, str]) -> Summary:
    weights = format_list(f"{weight:.2g}" for weight in np.sort(model.copula_.weights)[::-1])
    margins = "those of a plain Gaussian mixture, which fitted better than free ones"
    if not model.is_gaussian_mixture_:
        margins = _format_margins(model)
    descriptions = [
        {} if feature.levels else _describe_distribution(marginal)
        for feature, marginal in zip(model._table_schema.features, model.marginals_, strict=True)
    ]
    return _format_table(
        f"GMCM of {format_list(get_feature_names(model))}",
        {
            **data_lines,
            **_format_columns(get_feature_names(model), descriptions),
            "Components": f"{model.n_components_} ({weights})",
            "Margins": margins,
            "Parameters": f"{model.n_parameters_:,.0f} in effect, with the margins'",
            **_format_sample_size(model),
            **fit_lines,
            "Fit": _format_convergence(model),
        },
    )


def summarize_diffusion_kde(model: Any) -> Summary:
    check_is_fitted(model, "distribution_")
    locations, masses = model.modes()
    low, high = np.ravel(model.support())
    smoothing = f"one bandwidth, {model.bandwidth_:.3g}"
    if model.adaptive:
        smoothing = f"follows the density; one bandwidth would be {model.bandwidth_:.3g}"
    schema_lines = _format_columns(
        get_feature_names(model), [_describe_distribution(model.distribution_)]
    )
    # The support has the same information.
    schema_lines.pop("Bounds", None)
    modes = zip(locations[0], masses[0], strict=True)
    return _format_table(
        f"DiffusionKDE of {get_feature_names(model)[0]}",
        {
            "Smoothing": smoothing,
            "Support": f"{low:g} to {high:g}",
            **schema_lines,
            "Modes": format_list(f"{location:.4g} ({mass:.0%})" for location, mass in modes),
            **_format_sample_size(model),
        },
    )


def _build_mdn_summary(model: Any, model_lines: dict[str, str], weight_count: str) -> Summary:
    """Insert `model_lines` among the lines that both MDN estimators share."""
    target_names, targets = get_target_names(model), model._predictor.model.targets.columns
    lines = _format_columns(target_names, list(map(_describe_target, targets)))
    transformed = [["to a latent scale"] if target.transform else [] for target in targets]
    lines["Transform"] = _format_by_column(target_names, transformed) or "none"
    lines |= model_lines
    if np.isnan(model.gamma_):
        lines["Weights"] = f"{weight_count}, held back by early stopping"
    else:
        lines["Weights"] = f"{weight_count}, of which the data determine {model.gamma_:,.0f}"
    if not np.isnan(model.log_evidence_):
        lines["Log evidence"] = f"{model.log_evidence_:,.1f}"
    lines |= _format_sample_size(model)
    features = format_list(get_feature_names(model))
    title = f"{type(model).__name__} of {format_list(target_names)} given {features}"
    return _format_table(title, lines | {"Fit": _format_convergence(model)})


def _describe_target(target: Any) -> Description:
    """Describe an MDN's target, which has a schema only if it has a transform."""
    if target.transform is not None:
        return _describe_schema(target.transform.schema)
    return {
        "Period": _format_nonzero(target.family.period),
        "Rounding": _format_nonzero(target.recorded_resolution),
        "Point masses": [f"{value:g}" for value in target.point_mass_values],
    }


def _describe_distribution(distribution: Any) -> Description:
    return _describe_schema(distribution._transform.schema)


def _describe_schema(schema: Any) -> Description:
    description = {"Period": _format_nonzero(schema.period)}
    point_masses = schema.point_masses % schema.period if schema.period else schema.point_masses
    if np.isfinite([schema.low, schema.high]).any():
        source = "given" if schema.bounds_are_given else "inferred"
        description["Bounds"] = [f"{schema.low:g} to {schema.high:g} ({source})"]
    if schema.is_discrete:
        return description | {"Discrete": [f"in steps of {schema.step:g}"]}
    return description | {
        "Rounding": _format_nonzero(schema.resolution),
        "Point masses": [f"{value:g}" for value in point_masses],
    }


def _format_nonzero(value: float | None) -> list[str]:
    return [f"{value:g}"] if value else []


def _format_columns(names: Sequence[str], descriptions: Sequence[Description]) -> dict[str, str]:
    """Return a line for each property that at least one column has."""
    lines = {
        label: _format_by_column(names, [items.get(label, []) for items in descriptions])
        for label in COLUMN_LABELS
    }
    return {label: text for label, text in lines.items() if text}


def _format_by_column(names: Sequence[str], items_by_column: Sequence[list[str]]) -> str:
    """Return a list of all items, each with the name of its column if there are several."""
    return format_list(
        f"{item} for {name}" if len(names) > 1 else item
        for name, items in zip(names, items_by_column, strict=True)
        for item in items
    )


def _get_periods(model: Any) -> list[float | None]:
    return [target.family.period for target in model._predictor.model.targets.columns]


def _format_margins(model: Any) -> str:
    """Return the number of columns that use each kind of margin."""
    marginals, n_features = model.marginals, model.n_features_in_
    if is_pandas_series(marginals):
        marginals = marginals.fillna("auto").to_dict()
    if isinstance(marginals, Mapping):
        # The keys may be non-string labels, which the model does not store. Only the counts matter.
        marginals = [*[None] * (n_features - len(marginals)), *marginals.values()]
    # `set_params` may have replaced `marginals` since the fit, so any length is accepted.
    is_sequence = isinstance(marginals, list | tuple) or getattr(marginals, "ndim", 0) > 0
    methods = marginals if is_sequence else [marginals] * n_features
    counts = Counter(map(_get_margin_name, methods))
    return format_list(f"{count} {name}" for name, count in counts.items())


def _get_margin_name(method: Any) -> str:
    if method is None or isinstance(method, str):
        return "adaptive" if method in (None, "auto") else method
    return format_scipy_name(method)


def _format_sample_size(model: Any) -> dict[str, str]:
    """Return the line of the effective sample size, which a format-1 file does not have."""
    if np.isnan(size := model.effective_sample_size_):
        return {}
    effects = model._design_effects.items()
    causes = ", ".join(cause for cause, effect in effects if effect > MIN_LISTED_DESIGN_EFFECT)
    reduction = f", reduced by {causes}" if causes else ""
    return {"Sample": f"effective sample size {size:,.0f}{reduction}"}


def _format_convergence(model: Any) -> str:
    if model.converged_:
        return f"converged in {model.n_iter_:,} steps"
    return f"NOT converged after {model.n_iter_:,} steps: raise max_iter"


def _format_range(counts: Sequence[int]) -> str:
    minimum, maximum = min(counts), max(counts)
    return f"{minimum:,}" if minimum == maximum else f"{minimum:,} to {maximum:,}"


def format_list(items: Iterable[str]) -> str:
    entries = list(items)
    if len(entries) <= MAX_LISTED_ITEMS:
        return ", ".join(entries)
    n_shown = MAX_LISTED_ITEMS - 1
    return f"{', '.join(entries[:n_shown])} and {len(entries) - n_shown} more"


def _format_table(title: str, lines: dict[str, str]) -> Summary:
    label_width = max(map(len, lines))
    rows = [f"  {label:{label_width}}  {text}" for label, text in lines.items()]
    return Summary("\n".join([title, *rows]))
