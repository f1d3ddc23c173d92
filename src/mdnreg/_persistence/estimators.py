"""Serialization of the scikit-learn estimators."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.chunked_dataset import CAUSES
from mdnreg._gmcm.copula import GaussianMixtureCopula
from mdnreg._gmcm.extrapolation import ConditionalPredictor
from mdnreg._gmcm.model import create_joint_model
from mdnreg._margins import create_margin_distribution
from mdnreg._mdn.predictor import Predictor
from mdnreg._persistence import copula, networks
from mdnreg._persistence.consistency import check_reported_attributes
from mdnreg._persistence.extrapolation import read_extrapolation, write_extrapolation
from mdnreg._persistence.feasible_set import (
    read_feasible_set,
    read_statistics,
    write_feasible_set,
    write_statistics,
)
from mdnreg._persistence.inputs import read_inputs, write_inputs
from mdnreg._persistence.margins import read_margin, write_margin
from mdnreg._persistence.record import POSITIVE, Fields, Record
from mdnreg._persistence.table_format import read_table_format, write_table_format
from mdnreg._persistence.table_schema import read_labels, read_table_schema, write_table_schema
from mdnreg._persistence.values import read_value, write_value
from mdnreg._persistence.warm_start import read_warm_state, write_warm_state

BOOLEAN_TYPES = bool, np.bool_
# A scalar for one target, and an array for several.
PER_TARGET_TYPES = Real, np.ndarray
ROUTED_METHODS = ("fit", "predict", "score")
# Names the formula of `compute_extrapolation_odds` in the core. Another formula needs another name,
# so that each file keeps its predictions outside the training range.
EXTRAPOLATION = "quartic_odds"


@dataclass(frozen=True)
class Schema:
    """The serialization of one estimator class.

    Attributes
    ----------
    write_state, read_state : callable
        They write and read the state that prediction needs.
    derived_attributes : tuple of str
        The public attributes that `read_state` sets.
    reported_attributes : dict
        The attributes that describe the fit and are stored unchanged, with their allowed types.
    """

    write_state: Callable[[Any], Fields]
    read_state: Callable[[Record, Any], None]
    derived_attributes: tuple[str, ...]
    reported_attributes: dict[str, tuple[type, ...]]


def write_model(estimator: Any) -> Fields:
    schema, parameters = SCHEMAS[type(estimator).__name__], estimator.get_params(deep=False)
    check_is_fitted(estimator, list(schema.reported_attributes))
    saved_attributes = {
        *parameters,
        *schema.derived_attributes,
        *schema.reported_attributes,
        "n_features_in_",
        "feature_names_in_",
    }
    for name in vars(estimator).keys() - saved_attributes:
        if not name.startswith("_"):
            raise TypeError(f"A model file has no field for the attribute {name!r}. Delete it.")
    return {
        "parameters": {name: write_value(value, name) for name, value in parameters.items()},
        "n_features": int(estimator.n_features_in_),
        "feature_names": _write_column_names(estimator, "feature_names_in_"),
        "output": getattr(estimator, "_sklearn_output_config", {}).get("transform"),
        "design_effects": dict(estimator._design_effects),
        "requests": _write_metadata_requests(estimator),
        "reported": {
            name: write_value(getattr(estimator, name), name) for name in schema.reported_attributes
        },
    } | schema.write_state(estimator)


def read_model(record: Record, cls: type) -> Any:
    schema, estimator = SCHEMAS[cls.__name__], cls()
    parameters, reported = record.read_record("parameters"), record.read_record("reported")
    # A parameter that is newer than the file keeps its default.
    for name in filter(parameters.__contains__, estimator.get_params(deep=False)):
        setattr(estimator, name, read_value(parameters, name))
    for name, types in schema.reported_attributes.items():
        setattr(estimator, name, read_value(reported, name, *types))
    estimator.n_features_in_ = record.read_integer("n_features", 1, 2**31 - 1)
    _read_column_names(record, estimator, "feature_names", estimator.n_features_in_)
    if (output := record.read_field("output", str, type(None))) is not None:
        requirement = f"be null, since {cls.__name__} is not a transformer"
        record.require_field(hasattr(estimator, "set_output"), "output", requirement)
        estimator.set_output(transform=output)
    effects = record.read_record("design_effects")
    estimator._design_effects = {cause: effects.read_number(cause, POSITIVE) for cause in CAUSES}
    _read_metadata_requests(record.read_record("requests"), estimator)
    schema.read_state(record, estimator)
    check_reported_attributes(reported, estimator)
    return estimator


def _write_column_names(estimator: Any, attribute: str) -> list[str] | None:
    return list(getattr(estimator, attribute)) if hasattr(estimator, attribute) else None


def _read_column_names(record: Record, estimator: Any, field: str, n_columns: int) -> None:
    """Set the attribute `{field}_in_`, unless the field is null."""
    if (names := record.read_field(field, list, type(None))) is not None:
        is_valid = len(names) == n_columns and all(type(name) is str for name in names)
        record.require_field(is_valid, field, f"have one string for each of {n_columns} columns")
        setattr(estimator, f"{field}_in_", np.array(names, dtype=object))


def _write_metadata_requests(estimator: Any) -> Fields:
    """Return the arguments of `set_{method}_request` for each of ROUTED_METHODS."""
    if not hasattr(estimator, "_metadata_request"):
        return {}
    routing = estimator._get_metadata_request()
    requests = {method: getattr(routing, method).requests for method in ROUTED_METHODS}
    return {method: dict(aliases) for method, aliases in requests.items() if aliases}


def _read_metadata_requests(record: Record, estimator: Any) -> None:
    for method in filter(record.__contains__, ROUTED_METHODS):
        method_record = record.read_record(method)
        aliases = {
            name: method_record.read_field(name, bool, str, type(None))
            for name in getattr(estimator._get_metadata_request(), method).requests
            if name in method_record
        }
        if aliases:
            with config_context(enable_metadata_routing=True):
                getattr(estimator, f"set_{method}_request")(**aliases)


def _write_mdn(write_network: Callable[[Any], Fields], estimator: Any) -> Fields:
    network, trend = estimator._predictor.model, estimator._predictor.trend
    extrapolation = estimator._predictor.extrapolation
    has_other_labels = estimator._target_labels and not hasattr(estimator, "target_names_in_")
    return {
        **({"target_labels": list(estimator._target_labels)} if has_other_labels else {}),
        "target_names": _write_column_names(estimator, "target_names_in_"),
        "table": write_table_schema(estimator._table_schema),
        "expects_missing": np.isin(
            np.arange(estimator.n_features_in_), estimator._expected_missing
        ),
        "extrapolation": EXTRAPOLATION,
        "domain": extrapolation and write_extrapolation(extrapolation),
        "inputs": write_inputs(network.inputs),
        "targets": networks.write_targets(network.targets),
        "trend": None if trend is None else networks.write_trend(trend),
        "network": write_network(network),
    }


def _read_mdn(read_network: Callable[..., Any], record: Record, estimator: Any) -> None:
    record.read_choice("extrapolation", [EXTRAPOLATION])
    inputs = read_inputs(record.read_record("inputs"), estimator.n_features_in_)
    targets = networks.read_targets(record.read_record("targets"))
    network = read_network(record.read_record("network"), inputs, targets, estimator.n_features_in_)
    expects_missing = record.read_mask("expects_missing", estimator.n_features_in_)
    trend_record = record.read_optional_record("trend")
    trend = (
        None
        if trend_record is None
        else networks.read_trend(trend_record, expects_missing, targets)
    )
    domain = record.read_optional_record("domain")
    extrapolation = (
        None
        if domain is None
        else read_extrapolation(domain, estimator.n_features_in_, len(targets))
    )
    estimator._predictor = Predictor(network, trend, extrapolation)
    estimator._table_schema = read_table_schema(
        record.read_optional_record("table"), estimator.n_features_in_
    )
    estimator._expected_missing = np.flatnonzero(expects_missing).tolist()
    estimator.n_targets_ = len(targets)
    _read_column_names(record, estimator, "target_names", len(targets))
    labels = getattr(estimator, "target_names_in_", ())
    if "target_labels" in record:
        labels = read_labels(record, "target_labels", len(targets))
    estimator._target_labels = tuple(labels) if len(targets) > 1 else ()


def _write_adaptive_mdn(estimator: Any) -> Fields:
    state = estimator._ensemble_state
    warm_state = state and write_warm_state(state, estimator._data_state)
    return _write_mdn(networks.write_ensemble, estimator) | {"warm_state": warm_state}


def _read_adaptive_mdn(record: Record, estimator: Any) -> None:
    _read_mdn(networks.read_ensemble, record, estimator)
    estimator._ensemble_state = None
    if warm_state := record.read_optional_record("warm_state"):
        estimator._ensemble_state, estimator._data_state = read_warm_state(
            warm_state, estimator._predictor.model, estimator.n_features_in_
        )


def _write_gmcm(estimator: Any) -> Fields:
    margins = [write_margin(margin) for margin in estimator._model.margins]
    ranges = estimator._conditionals.ranges
    return {
        "copula": copula.write_model(estimator.copula_),
        "margins": margins,
        "domain": None if ranges is None else {"lows": ranges[0], "highs": ranges[1]},
        "table": write_table_schema(estimator._table_schema),
        "table_format": write_table_format(estimator._table_format),
        "generated_rows": write_feasible_set(estimator._feasible_set),
        "statistics": estimator._statistics and write_statistics(estimator._statistics),
    }


def _read_gmcm(record: Record, estimator: Any) -> None:
    estimator.copula_ = copula.read_model(record.read_record("copula"), GaussianMixtureCopula)
    estimator.n_components_ = estimator.copula_._latent.n_clusters
    n_columns = estimator.copula_.means.shape[1]
    margins = [read_margin(margin_record) for margin_record in record.read_records("margins")]
    record.require_field(
        len(margins) == n_columns == estimator.n_features_in_,
        "margins",
        f"match n_features={estimator.n_features_in_} and the copula's {n_columns} columns; "
        f"got {len(margins)} entries",
    )
    estimator._model = create_joint_model(margins, estimator.copula_._latent)
    ranges, sample_size = None, estimator.effective_sample_size_
    if (domain := record.read_optional_record("domain")) is not None:
        ranges = np.array([domain.read_floats(key, (n_columns,)) for key in ("lows", "highs")])
        domain.require_field((ranges[0] < ranges[1]).all(), "lows", "be below highs")
        record.require_field(
            sample_size > 0, "domain", "be null if effective_sample_size_ is not positive"
        )
    estimator._conditionals = ConditionalPredictor(estimator._model, ranges, sample_size)
    estimator._table_schema = read_table_schema(record.read_optional_record("table"), n_columns)
    estimator._table_format = read_table_format(record, "table_format", estimator._table_schema)
    generated_rows = record.read_optional_record("generated_rows")
    estimator._feasible_set = read_feasible_set(generated_rows, margins)
    statistics = record.read_optional_record("statistics")
    estimator._statistics = statistics and read_statistics(statistics, n_columns)
    estimator._constants = np.full(n_columns, np.nan)
    estimator.marginals_ = [create_margin_distribution(margin) for margin in margins]


def _write_imputer(estimator: Any) -> Fields:
    is_constant = ~np.isnan(estimator._constants)
    constants = {"is_constant": is_constant, "constants": estimator._constants[is_constant]}
    return _write_gmcm(estimator) | constants


def _read_imputer(record: Record, estimator: Any) -> None:
    _read_gmcm(record, estimator)
    is_constant = record.read_mask("is_constant", estimator.n_features_in_)
    estimator._constants[is_constant] = record.read_floats("constants", (int(is_constant.sum()),))


def _write_kde(estimator: Any) -> Fields:
    return {"margin": write_margin(estimator._margin)}


def _read_kde(record: Record, estimator: Any) -> None:
    n_features = estimator.n_features_in_
    record.require_field(n_features == 1, "n_features", f"be 1; got {n_features}")
    estimator._margin = read_margin(record.read_record("margin"))
    estimator.distribution_ = create_margin_distribution(estimator._margin)


SAMPLE_ATTRIBUTES: dict[str, tuple[type, ...]] = {"effective_sample_size_": (Real,)}
CONVERGENCE_ATTRIBUTES = SAMPLE_ATTRIBUTES | {
    "converged_": BOOLEAN_TYPES,
    "n_iter_": (Integral,),
}
NETWORK_ATTRIBUTES = CONVERGENCE_ATTRIBUTES | {
    "gamma_": (Real,),
    "log_evidence_": (Real,),
    "history_": (dict,),
    "resolution_": PER_TARGET_TYPES,
}
SCHEMAS = {
    "MDN": Schema(
        _write_adaptive_mdn,
        _read_adaptive_mdn,
        derived_attributes=("n_targets_", "target_names_in_"),
        reported_attributes=NETWORK_ATTRIBUTES
        | {
            "alpha_": (np.ndarray,),
            "alpha_groups_": (list,),
            "feature_relevance_": (np.ndarray,),
            "information_gain_": (Real,),
            "n_kernels_": (tuple,),
            "n_hidden_": (tuple,),
            "n_weights_": (tuple,),
            "n_networks_": (Integral,),
            "covariance_": (str,),
        },
    ),
    "FixedKernelMDN": Schema(
        partial(_write_mdn, networks.write_fixed_kernel_network),
        partial(_read_mdn, networks.read_fixed_kernel_network),
        derived_attributes=("n_targets_", "target_names_in_"),
        reported_attributes=NETWORK_ATTRIBUTES
        | {
            "alpha_": (Real,),
            "n_kernels_": PER_TARGET_TYPES,
            "n_weights_": (Integral,),
            "n_centers_": (Integral,),
            "kernel_smoothness_": PER_TARGET_TYPES,
            "basis_width_": (Real,),
            "whiten_": BOOLEAN_TYPES,
        },
    ),
    "GMCM": Schema(
        _write_gmcm,
        _read_gmcm,
        derived_attributes=("copula_", "marginals_", "n_components_"),
        reported_attributes=CONVERGENCE_ATTRIBUTES
        | {"n_parameters_": (Real,), "is_gaussian_mixture_": BOOLEAN_TYPES},
    ),
    "DiffusionKDE": Schema(
        _write_kde,
        _read_kde,
        derived_attributes=("distribution_",),
        reported_attributes=SAMPLE_ATTRIBUTES | {"bandwidth_": (Real,)},
    ),
}
SCHEMAS["GMCMImputer"] = replace(
    SCHEMAS["GMCM"], write_state=_write_imputer, read_state=_read_imputer
)
