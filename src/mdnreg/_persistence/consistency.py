"""Checks that a loaded estimator's reported attributes agree with its model."""

from typing import Any

import numpy as np

from mdnreg._persistence.record import FINITE, POSITIVE, PROBABILITY, Bounds, Record

COUNT = 0, 2**53
NON_NEGATIVE = 0.0, FINITE[1]
ANY_NUMBER = -np.inf, np.inf


class AttributeChecker:
    """Rejects the fields of the record `reported`, which `estimator` has as attributes."""

    def __init__(self, reported: Record, estimator: Any) -> None:
        self.reported, self.estimator = reported, estimator

    def require_equal(self, name: str, expected: Any) -> None:
        value = getattr(self.estimator, name)
        with self.reported.attribute_errors_to(name):
            is_equal = bool(value == expected)
        requirement = f"be {expected!r:.60}, as in the network; got {value!r:.60}"
        self.reported.require_field(is_equal, name, requirement)

    def require_numbers(
        self, name: str, bounds: Bounds, shape: tuple[int, ...] = (), *, allow_nan: bool = False
    ) -> None:
        with self.reported.attribute_errors_to(name):
            values = np.asarray(getattr(self.estimator, name))
        is_valid = values.shape == shape and values.dtype.kind in "iuf"
        if is_valid:
            is_in_bounds = (values >= np.float64(bounds[0])) & (values <= np.float64(bounds[1]))
            is_valid = bool((is_in_bounds | (np.isnan(values) & allow_nan)).all())
        requirement = f"have shape {shape}, with numbers from {bounds[0]:g} to {bounds[1]:g}"
        self.reported.require_field(is_valid, name, f"{requirement}; got {values!s:.60}")


def check_reported_attributes(reported: Record, estimator: Any) -> None:
    checker = AttributeChecker(reported, estimator)
    checker.require_numbers("effective_sample_size_", POSITIVE, allow_nan=True)
    if hasattr(estimator, "n_iter_"):
        checker.require_numbers("n_iter_", COUNT)
    CHECKS[type(estimator).__name__](checker, estimator)


def _check_shared_network_attributes(checker: AttributeChecker, estimator: Any) -> tuple[int, ...]:
    """Check what both MDNs report, and return the shape of an attribute with a value per target."""
    target_shape = (estimator.n_targets_,) if estimator.n_targets_ > 1 else ()
    checker.require_numbers("gamma_", ANY_NUMBER, allow_nan=True)
    checker.require_numbers("log_evidence_", ANY_NUMBER, allow_nan=True)
    checker.require_numbers("resolution_", NON_NEGATIVE, target_shape)
    history = estimator.history_
    is_valid = "iteration" in history and all(
        isinstance(key, str) and isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
        for key, values in history.items()
    )
    if is_valid:
        shape = history["iteration"].shape
        is_valid = len(shape) == 1 and all(
            values.shape == shape or (key == "alpha" and values.shape[:-1] == shape)
            for key, values in history.items()
        )
    requirement = 'map "iteration" and other names to numeric arrays with one entry for each round'
    checker.reported.require_field(is_valid, "history_", requirement)
    return target_shape


def _check_mdn(checker: AttributeChecker, estimator: Any) -> None:
    _check_shared_network_attributes(checker, estimator)
    architectures = [network.architecture for network in estimator._predictor.model.networks]
    shape = (len(architectures),)
    checker.require_equal("n_networks_", len(architectures))
    checker.require_numbers("n_kernels_", COUNT, shape)
    checker.require_equal("n_kernels_", tuple(a.head.n_adaptive_kernels for a in architectures))
    checker.require_equal("n_hidden_", tuple(a.hidden_sizes for a in architectures))
    checker.require_numbers("n_weights_", COUNT, shape)
    checker.require_equal("covariance_", architectures[0].head.covariance)
    checker.require_numbers("feature_relevance_", PROBABILITY, (estimator.n_features_in_,))
    checker.require_numbers("information_gain_", ANY_NUMBER, allow_nan=True)
    alpha_shape, names = (
        estimator.history_.get("alpha", np.empty(0)).shape[1:],
        estimator.alpha_groups_,
    )
    checker.require_numbers("alpha_", (0, np.inf), alpha_shape, allow_nan=True)
    is_valid = (len(names),) == alpha_shape and all(isinstance(name, str) for name in names)
    checker.reported.require_field(is_valid, "alpha_groups_", "name each entry of alpha_")


def _check_fixed_kernel_mdn(checker: AttributeChecker, estimator: Any) -> None:
    target_shape = _check_shared_network_attributes(checker, estimator)
    basis = estimator._predictor.model.basis
    checker.require_numbers("alpha_", (0, np.inf), allow_nan=True)
    checker.require_numbers("n_kernels_", (1, COUNT[1]), target_shape)
    checker.require_numbers("n_weights_", COUNT)
    checker.require_equal("n_centers_", len(basis.centers))
    checker.require_numbers("kernel_smoothness_", NON_NEGATIVE, target_shape)
    checker.require_numbers("basis_width_", POSITIVE)


CHECKS = {
    "MDN": _check_mdn,
    "FixedKernelMDN": _check_fixed_kernel_mdn,
    "GMCM": lambda checker, _: checker.require_numbers("n_parameters_", NON_NEGATIVE),
    "DiffusionKDE": lambda checker, _: checker.require_numbers("bandwidth_", NON_NEGATIVE),
}
CHECKS["GMCMImputer"] = CHECKS["GMCM"]
