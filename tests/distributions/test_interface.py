"""Result shapes, row indexing, threading and input validation."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg.distributions import JointMixture, Mixture, _base
from tests.distributions import cases
from tests.distributions.cases import N_ROWS, PERIODS

POINTWISE_METHODS = ["pdf", "logpdf", "cdf", "ccdf", "logcdf", "logccdf", "icdf", "iccdf", "crps"]
PAIRED_METHODS = [*POINTWISE_METHODS, "responsibilities", "hdr", "interval"]
STATISTIC_METHODS = ["mean", "mode", "modes", "variance", "standard_deviation"]
VALUES = np.linspace(0.01, 0.99, N_ROWS)
FACTORIES = {
    "line": cases.make_random_mixture,
    "circle": lambda: cases.make_random_mixture(360),
    "grid": lambda: cases.make_grid_mixture(360, n_kernels=8),
    "joint": lambda: cases.make_joint_mixture([None, 360, None], True),
}


@pytest.fixture(params=PERIODS)
def dist(request):
    return cases.make_random_mixture(request.param)


@pytest.fixture(params=FACTORIES)
def any_dist(request):
    return FACTORIES[request.param]()


def call_all_methods(dist):
    """Return the results of every method except `sample`, as arrays whose first axis is the row."""
    if isinstance(dist, Mixture):
        results = [getattr(dist, name)() for name in [*STATISTIC_METHODS, "median", "entropy"]]
        results += [getattr(dist, name)(0.4) for name in PAIRED_METHODS]
    else:
        results = [getattr(dist, name)() for name in [*STATISTIC_METHODS, "covariance"]]
        results += [dist.logpdf([1, 2, 3]), dist.responsibilities([1, 2, 3])]
    results += [dist.variance(part="noise"), dist.weights, dist.means, dist.scales]
    return [array for item in results for array in (item if isinstance(item, tuple) else [item])]


@pytest.mark.parametrize("name", PAIRED_METHODS)
def test_argument_is_scalar_or_has_one_value_per_row(dist, name):
    method = getattr(dist, name)
    assert_array_equal(method(VALUES[:, None]), method(VALUES))
    assert_array_equal(method(0.3), method(np.full(N_ROWS, 0.3)))
    for invalid in VALUES[:5], VALUES[:1], VALUES[:5, None], np.full((N_ROWS, 2), 0.5), []:
        with pytest.raises(ValueError, match=f"each of the {N_ROWS} rows"):
            method(invalid)


@pytest.mark.parametrize("name", POINTWISE_METHODS)
@pytest.mark.parametrize(("n", "m"), [(N_ROWS, 3), (3, 70), (1, 1), (2, 0)])
def test_outer_applies_every_value_to_every_row(dist, name, n, m):
    values, method = np.linspace(0.1, 0.9, m), getattr(dist[:n], name)
    expected = np.reshape([method(value) for value in values], (m, n)).T
    assert_array_equal(method(values, outer=True), expected, strict=True)


@pytest.mark.parametrize(("n", "m"), [(N_ROWS, 3), (3, 70), (2, 0)])
def test_outer_with_several_targets(n, m):
    dist, y = FACTORIES["joint"]()[:n], np.random.default_rng(0).uniform(0, 360, (m, 3))
    expected = np.reshape([dist.logpdf(point) for point in y], (m, n)).T
    assert_array_equal(dist.logpdf(y, outer=True), expected, strict=True)


@pytest.mark.parametrize(("shape", "sizes"), [((), ()), (5, (5,)), ((2, 3), (2, 3)), (0, (0,))])
def test_sample_shape_and_seeding(any_dist, shape, sizes):
    draws = any_dist.sample(shape, rng=3)
    assert draws.shape == (*sizes, len(any_dist), *any_dist.means.shape[2:])
    assert_array_equal(draws, any_dist.sample(shape, rng=np.random.default_rng(3)))


@pytest.mark.parametrize(
    "rows", [0, -1, np.int64(20), slice(3, 30, 4), slice(None, None, -1), [5, 5, 2], slice(0)]
)
def test_row_results_do_not_depend_on_batch(any_dist, rows):
    index = np.atleast_1d(np.arange(len(any_dist))[rows])
    assert len(any_dist[rows]) == len(index)
    for subset_result, batch_result in zip(
        call_all_methods(any_dist[rows]), call_all_methods(any_dist), strict=True
    ):
        # Variable-length results are padded to the longest in the batch.
        assert_allclose(
            subset_result, batch_result[index][tuple(map(slice, subset_result.shape))], rtol=1e-9
        )
        assert np.isfinite(subset_result).sum() == np.isfinite(batch_result[index]).sum()


def test_boolean_masks_iteration_and_invalid_indices(dist):
    assert_array_equal(dist[VALUES > 0.5].mean(), dist.mean()[VALUES > 0.5])
    assert_array_equal([row.mean()[0] for row in dist], dist.mean())
    for invalid in N_ROWS, -N_ROWS - 1, [N_ROWS], [[0, 1]], (0, 1), 0.5:
        with pytest.raises(IndexError):
            dist[invalid]


def test_fully_broadcast_rows_match_single_row():
    dist = Mixture(np.broadcast_to([0.4, 0.6], (100, 2)), [0, 5], 1)
    for batch_result, row_result in zip(
        call_all_methods(dist), call_all_methods(dist[0]), strict=True
    ):
        assert_allclose(batch_result, np.repeat(row_result, 100, axis=0), atol=1e-12)
    assert len(np.unique(dist.sample(rng=0))) == 100


def test_results_do_not_depend_on_blocks_threads_or_pickling(any_dist, monkeypatch):
    expected = [*call_all_methods(any_dist), any_dist.sample(3, rng=0)]
    monkeypatch.setattr(_base, "KERNEL_EVALUATIONS_PER_BLOCK", 1)
    copy = pickle.loads(pickle.dumps(any_dist))
    copy.n_threads = 3
    for actual, expected_array in zip(
        [*call_all_methods(copy), copy.sample(3, rng=0)], expected, strict=True
    ):
        assert_allclose(actual, expected_array, rtol=1e-9)


def test_input_and_output_angles_are_wrapped():
    dist = Mixture([0.6, 0.4], [-1e-20, -725.0], [10, 20], period=360)
    assert_array_equal(dist.means, [[0, 355]])
    for name in "logpdf", "cdf", "crps":
        assert_allclose(
            getattr(dist, name)([-350, 730, 3.6e12 + 10]), getattr(dist, name)([10] * 3)
        )
    low, high = dist.interval(0.9)
    assert low > high
    assert dist.hdr(0.9)[0, 0, 0] > dist.hdr(0.9)[0, 0, 1]
    for angles in dist.sample(500, rng=0), dist.mean(), dist.median(), dist.mode(), low, high:
        assert ((angles >= 0) & (angles < 360)).all()


def make_read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.float32,
        np.asfortranarray,
        make_read_only,
        lambda array: array.astype(">f8"),
        lambda array: np.repeat(array, 2, axis=0)[::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: pd.DataFrame(array).convert_dtypes(),
        pl.DataFrame,
    ],
)
def test_results_do_not_depend_on_input_container(convert):
    arrays = np.array([[[0.25, 0.75], [0.5, 0.5], [1, 0]], [[0, 4], [1, 2], [3, 3]], [[1, 2]] * 3])
    dist, expected, y = Mixture(*map(convert, arrays)), Mixture(*arrays), np.array([1.0, 2, 3])
    assert_array_equal(dist.logpdf(convert(y)), expected.logpdf(y))
    assert_array_equal(dist.mode(), expected.mode())


def test_parameters_are_read_only_and_weights_are_normalized(any_dist):
    assert not any(a.flags.writeable for a in (any_dist.weights, any_dist.means, any_dist.scales))
    assert f"{len(any_dist)} rows" in repr(any_dist)
    assert_allclose(Mixture(np.float32([0.1, 0.2, 0.7]), 0, 1).weights.sum(), 1, rtol=1e-15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights": [1.5, -0.5]}, r"weights\[1\] is -0.5"),
        ({"weights": [0.5, 0.4]}, "weights must sum to 1"),
        ({"weights": [0.5, np.nan]}, r"weights\[1\] is NaN"),
        ({"weights": [0.2, 0.3, 0.5]}, "do not broadcast"),
        ({"weights": []}, "weights is empty"),
        ({"means": np.inf}, "means must be finite"),
        ({"means": ["0", "1"]}, "means must be an array of real numbers"),
        ({"means": [1j, 0]}, "means must be an array of real numbers"),
        ({"means": np.zeros((1, 1, 2, 2))}, "means has shape"),
        ({"scales": 0}, "scales must be positive"),
        ({"scales": np.nan}, "scales is NaN"),
        ({"scales": np.inf}, "scales must be finite unless"),
        ({"scales": 1e-200}, "scales must lie between"),
        ({"scales": 1e-99, "period": 1e99}, "scales must be at least"),
        ({"period": 0}, "period must be"),
        ({"period": np.inf}, "period must be"),
        ({"period": "360"}, "period must be a number"),
        ({"model_variances": -1}, "model_variances must be non-negative"),
        ({"model_variances": 2}, "model_variances must not exceed"),
        ({"n_threads": 0}, "n_threads must be at least 1"),
    ],
)
@pytest.mark.parametrize("mixture_class", [Mixture, JointMixture])
def test_invalid_parameters_raise(mixture_class, overrides, message):
    means = [0, 1] if mixture_class is Mixture else [[0, 1], [2, 3]]
    with pytest.raises((ValueError, TypeError), match=message):
        mixture_class(**{"weights": [0.5, 0.5], "means": means, "scales": 1} | overrides)


@pytest.mark.parametrize(
    ("factors", "period", "message"),
    [
        ([[1, 0.6], [0, 0.8]], None, "lower triangular"),
        ([[1, 0], [1, 0]], None, "positive diagonal"),
        ([[1, 0], [1, 1]], None, "rows of length 1"),
        ([[1, 0], [0.6, 0.8]], [None, 360], "identity for circular"),
        (np.eye(3), None, "must end in shape"),
        (None, [360], "period has 1 entries"),
    ],
)
def test_invalid_joint_parameters_raise(factors, period, message):
    with pytest.raises(ValueError, match=message):
        JointMixture(1, [0, 0], 1, period=period, correlation_factors=factors)


@pytest.mark.parametrize("name", PAIRED_METHODS)
@pytest.mark.parametrize("value", [np.nan, np.inf, "a", None])
def test_invalid_arguments_raise(dist, name, value):
    with pytest.raises((ValueError, TypeError), match=r"^(y|u|coverage) must"):
        getattr(dist, name)(value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.icdf(1.1), r"u must lie in \[0, 1\]"),
        (lambda d: d.iccdf(-0.1), r"u must lie in \[0, 1\]"),
        (lambda d: d.interval(90), "coverage must lie in"),
        (lambda d: d.hdr(1), "coverage must lie strictly"),
        (lambda d: d.modes(-1), "min_mass must be"),
        (lambda d: d.modes(min_dip=2), "min_dip must be"),
        (lambda d: d.variance(part="all"), "part must be one of"),
        (lambda d: d.pdf(np.ones((2, 2)), outer=True), "must be 1-D"),
        (lambda d: d.sample(-1), "shape must"),
        (lambda d: d.sample(2.5), "shape must"),
    ],
)
def test_out_of_range_arguments_raise(dist, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(dist)


def test_invalid_joint_arguments_raise():
    dist = FACTORIES["joint"]()
    for name in {*PAIRED_METHODS, "median", "entropy"} - {"pdf", "logpdf", "responsibilities"}:
        with pytest.raises(ValueError, match=r"marginal\(j\)"):
            getattr(dist, name)(0.5)
    for y in 1.0, np.ones(N_ROWS), np.ones((N_ROWS, 2)), np.ones((2, 3)), [0, np.nan, 0]:
        with pytest.raises(ValueError, match=r"^y must"):
            dist.logpdf(y)
    for j in 3, -4, 0.5:
        with pytest.raises((ValueError, TypeError), match=r"^j must"):
            dist.marginal(j)


def test_result_exceeding_memory_raises():
    weights = np.broadcast_to(1.0, (10**7, 1))
    single, joint = Mixture(weights, 0, 1), JointMixture(weights, [0, 0], 1)
    for call in (
        lambda: single.pdf(np.zeros(10**6), outer=True),
        lambda: joint.pdf(np.zeros((10**6, 2)), outer=True),
        lambda: single.sample(10**6),
    ):
        with pytest.raises(ValueError, match="GB of memory"):
            call()
