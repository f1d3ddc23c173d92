"""Inference of a column's lattice, bounds and point masses."""

import numpy as np
import pytest

from mdnreg._data.column_options import ColumnOptions
from mdnreg._data.column_statistics import count_unique_values
from mdnreg._data.schema import infer_schema

INF = np.inf
N_ROWS = 2000


def infer(y, weight=1.0, **options):
    values, counts = count_unique_values(np.asarray(y, float), np.full(len(y), weight))
    return infer_schema(values, counts, ColumnOptions(**options), "y")


# Each sampler, with the expected low, high, step and point masses.
COLUMNS = {
    "normal": (lambda rng, n: rng.normal(size=n), -INF, INF, 0, []),
    "positive normal": (lambda rng, n: rng.normal(100, 20, n), -INF, INF, 0, []),
    "finely rounded": (lambda rng, n: rng.normal(size=n).round(1), -INF, INF, 0, []),
    "heavy tails": (lambda rng, n: rng.standard_t(2, n), -INF, INF, 0, []),
    "lognormal": (lambda rng, n: rng.lognormal(3, 0.4, n), 0, INF, 0, []),
    "exponential": (lambda rng, n: rng.exponential(40, n), 0, INF, 0, []),
    "proportion": (lambda rng, n: rng.beta(2, 4, n), 0, 1, 0, []),
    "percentage": (lambda rng, n: 100 * rng.beta(2, 1.5, n), 0, 100, 0, []),
    "zeros": (lambda rng, n: rng.lognormal(3, 1, n) * (rng.random(n) < 0.3), 0, INF, 0, [0]),
    "cap": (lambda rng, n: np.minimum(rng.normal(size=n), 1.5), -INF, 1.5, 0, [1.5]),
    "inner mass": (lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.5), -INF, INF, 0, [0]),
    "counts": (lambda rng, n: rng.poisson(3, n), 0, INF, 1, []),
    "large counts": (lambda rng, n: rng.poisson(900, n), -INF, INF, 1, []),
    "ratings": (lambda rng, n: rng.integers(2, 11, n) / 2, 1, 5, 0.5, []),
    "odd values": (lambda rng, n: rng.choice([1, 3, 5], n), 1, 5, 2, []),
    "binary": (lambda rng, n: rng.random(n) < 0.02, 0, 1, 1, []),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("seed", range(3))
def test_schema_matches_the_generating_distribution(name, seed):
    sample, *expected = COLUMNS[name]
    schema = infer(sample(np.random.default_rng(seed), N_ROWS))
    assert [schema.low, schema.high, schema.step, schema.point_masses.tolist()] == expected


def test_sharp_edges_are_bounds_just_beyond_the_extremes():
    y = np.random.default_rng(0).uniform(-3, 7, N_ROWS)
    schema = infer(y)
    assert -3.05 < schema.low < y.min()
    assert y.max() < schema.high < 7.05


def test_large_equal_weights_are_no_evidence_of_an_edge():
    assert infer(np.random.default_rng(0).normal(size=300), weight=1000.0).is_unconstrained


def test_column_scaled_to_its_range_is_not_a_proportion():
    y = np.random.default_rng(0).gamma(9, size=500)
    assert infer((y - y.min()) / np.ptp(y)).is_unconstrained


def test_options_override_the_inference():
    y = np.random.default_rng(0).poisson(3, N_ROWS)
    assert infer(y, bounds=(-INF, INF), discrete=False).is_unconstrained
    schema = infer(0.05 * y * y, bounds=(-0.12, INF), discrete=True, resolution=0.05)
    assert (schema.low, schema.step) == (-0.1, 0.05)


def test_value_on_a_given_bound_is_a_point_mass():
    assert infer([0, 0.31, 0.47, 2.9], bounds=(0, INF)).point_masses.tolist() == [0]
