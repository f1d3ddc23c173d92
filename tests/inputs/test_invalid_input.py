"""Invalid data and parameters raise errors that name their cause."""

import datetime
import re
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from mdnreg import GMCM, metrics, plot
from mdnreg.distributions import Mixture
from support.entry_points import CALLS, ESTIMATORS, FITS, NETWORKS, SMALL, TEST, parametrize_over
from tests.inputs.cases import copy_with, parametrize_over_calls

INPUT_ERRORS = ValueError, TypeError


def set_first(array, value, dtype=float):
    return copy_with(array.astype(dtype), (0,) * array.ndim, value)


INVALID_INPUTS = {
    "NaN": lambda a: set_first(a, np.nan),
    "masked": lambda a: np.ma.array(a, mask=set_first(0 * a, 1)),
    "infinity": lambda a: set_first(a, np.inf),
    "strings": lambda a: a.astype(str),
    "one string": lambda a: set_first(a, "1", object),
    "a date": lambda a: set_first(a, datetime.date(2000, 1, 1), object),
    "dates": lambda a: a.astype(int).astype("datetime64[D]"),
    "complex": lambda a: a + 1j,
    "ragged": lambda a: [a.tolist(), 1],
    "sparse": lambda a: sparse.csr_array(a.reshape(len(a), -1)),
    "empty": lambda a: a[:0],
    "too many axes": lambda a: np.tile(a, (2, 2, 2, 1, 1, 1)),
}


def test_single_row_distribution_rejects_empty_input():
    with pytest.raises(ValueError, match="empty"):
        Mixture(1, 0, 1).logpdf([])


@parametrize_over_calls(lambda call: call.arguments)
def test_invalid_input_error_names_argument(call):
    failures = []
    for key, array in call.arguments.items():
        corruptions = dict(INVALID_INPUTS)
        if key in call.nullable_arguments:
            del corruptions["NaN"], corruptions["masked"]
        if key in {"sample_weight", "scales", "concentrations", "u", "coverage", "speed"}:
            corruptions["negative"] = lambda a: set_first(a, -0.5)
        if key in {"u", "coverage"}:
            corruptions["above 1"] = lambda a: set_first(a, 1.5)
        if key == "censored":
            corruptions["not a flag"] = lambda a: set_first(a, 0.5)
        if key == "covariances":
            corruptions["indefinite"] = lambda a: a - 0.9
        if key == "means" and "covariances" in call.arguments:
            corruptions["too large"] = lambda a: set_first(a, 1e300)
        if "speed" in call.arguments:
            del corruptions["too many axes"]
        # An argument that no other argument is paired with may have any length.
        if len(call.arguments) > 1 and call.row_arguments != (key,):
            corruptions["mismatched"] = lambda a: np.r_[a, a[:1]]
        for name, corrupt in corruptions.items():
            try:
                result = call(**{key: corrupt(array)})
                # A distribution takes any array shaped like its samples, and keeps its axes.
                if (
                    name != "too many axes"
                    or key not in {"y", "u"}
                    or result.shape[:3] != (2, 2, 2)
                ):
                    failures.append(f"{key}, {name}: accepted")
            except UserWarning as warning:
                # A network accepts a first missing value, with a warning.
                if name not in {"NaN", "masked"} or "X column 0 has missing" not in str(warning):
                    raise
            except INPUT_ERRORS as error:
                names = "|".join([*call.arguments, "rows"]) if name == "mismatched" else key
                if not re.search(rf"\b({names})\b", str(error)):
                    failures.append(f"{key}, {name}: {error}")
    assert not failures


@parametrize_over(FITS)
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
@pytest.mark.parametrize("value", [np.inf, "1.5", datetime.datetime(2000, 1, 1)], ids=str)
def test_invalid_input_error_names_column(entry, frame, value):
    if entry in NETWORKS.values() and isinstance(value, datetime.datetime):
        pytest.skip("The networks accept dates.")
    name = next(name for name, candidate in FITS.items() if candidate is entry)
    call = CALLS[f"{name}.fit"]
    key, array = next(iter(call.arguments.items()))
    columns = {} if array.ndim == 1 else {"a": array[:, 0]}
    with pytest.raises(INPUT_ERRORS, match=f"{key} column 'b'"):
        call(**{key: frame(columns | {"b": [value] * len(array)})})


@parametrize_over(ESTIMATORS)
def test_failed_fit_preserves_previous_fit(entry):
    model = entry.fit(SMALL)
    expected = entry.log_density(model, TEST)
    with pytest.raises(ValueError, match="constant"):
        model.fit(**entry.make_arguments(np.ones((50, 5))))
    assert_array_equal(entry.log_density(model, TEST), expected)


@parametrize_over(ESTIMATORS)
def test_prediction_requires_fit_and_matching_feature_count(entry):
    with pytest.raises(NotFittedError):
        entry.log_density(entry.make_estimator(), TEST)
    with pytest.raises(ValueError, match="X has 5 features"):
        entry.model.score(np.ones((2, 5)), np.ones(2))


@parametrize_over(ESTIMATORS)
def test_summaries_metrics_and_plots_require_fit(entry):
    reports = [entry.factory.summary, plot.history, plot.relevance]
    for function in (
        *(metrics.log_score, metrics.crps, metrics.pit, metrics.coverage),
        *(metrics.calibration_error, metrics.Scorer(), plot.pit_histogram, plot.coverage_curve),
        *(plot.density, plot.polar_density, plot.density_map),
        *(plot.contours, plot.pairs) * (entry.factory is GMCM),
    ):
        reports.append(partial(function, **entry.make_arguments(SMALL)))
    for report in reports:
        with pytest.raises(NotFittedError):
            report(entry.make_estimator())


@parametrize_over(NETWORKS)
def test_invalid_network_calls_raise(entry):
    X = TEST[:, :2]
    with pytest.raises(ValueError, match="y has 2 column"):
        entry.model.log_density(X, X)
    with pytest.raises(ValueError, match='needs prediction="mean"'):
        entry.model.predict(X, return_std=True)
    for levels in 1.5, [-0.1], [0.5, np.nan], [[0.1, 0.9]], [], "median", None:
        with pytest.raises(INPUT_ERRORS, match="levels"):
            entry.model.predict_quantiles(X, levels)
    with pytest.raises(ValueError, match="y column 'b' is constant"):
        entry.make_estimator(period=[None, 1]).fit(
            X, pd.DataFrame({"a": X[:, 0], "b": range(len(X))})
        )


@parametrize_over(NETWORKS)
@pytest.mark.parametrize(
    "options",
    [
        {"period": -1},
        {"period": [1, 2]},
        {"feature_period": {"z": 1}},
        {"resolution": "fine"},
        {"bounds": "positive"},
        {"bounds": 0},
        {"bounds": (1, -1)},
        {"bounds": (np.nan, 9)},
        {"bounds": (-9, 0, 9)},
        {"bounds": ("-9", "9")},
        {"bounds": {"z": (-9, 9)}},
        {"bounds": (-9, 9), "period": 360},
        {"bounds": (-9, 9), "target_transform": None},
        {"discrete": "yes"},
        {"discrete": [True, False]},
        {"discrete": True, "resolution": None},
        {"target_transform": "log"},
        {"target_transform": np.log},
        {"regularization": "ridge"},
        {"regularization": 0},
        {"prediction": "best"},
        {"n_kernels": 2.5},
        {"max_iter": 0},
        {"max_iter": np.timedelta64(5, "s")},
        {"tol": np.nan},
        {"n_threads": 0},
        {"random_state": -1},
        {"random_state": "0"},
    ],
    ids=str,
)
def test_invalid_parameter_error_names_parameter(entry, options):
    with pytest.raises(INPUT_ERRORS, match=next(iter(options))):
        entry.fit(SMALL, **options)


@parametrize_over(NETWORKS)
@pytest.mark.parametrize("alpha", [1e-300, 1e-60, 1e-15, 9e14, 1e200])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_extreme_alpha_fits_or_raises(entry, alpha):
    if entry is NETWORKS["MDN"] and not 1e-15 <= alpha < 1e15:
        with pytest.raises(ValueError, match="regularization must be"):
            entry.fit(SMALL, regularization=alpha)
    else:
        assert np.isfinite(entry.score(entry.fit(SMALL, regularization=alpha, max_iter=300)))


def test_spherical_kernels_require_similar_target_scales():
    model = NETWORKS["MDN"].make_estimator(covariance="spherical")
    with pytest.raises(ValueError, match=r"spherical.*differ by a factor"):
        model.fit(SMALL[:, :1], SMALL[:, 1:] * [1e9, 1])
