import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

from mdnreg import idr


def simulate_replicates(n, d, null_weight=0.7):
    rng = np.random.default_rng(0)
    scores, is_null = rng.normal(size=(n, d)), rng.random(n) < null_weight
    signal = 2.5 + 1.2 * (0.2**0.5 * scores + 0.8**0.5 * rng.normal(size=(n, 1)))
    return np.where(is_null[:, None], scores, signal), is_null


@pytest.mark.parametrize(("d", "null_weight"), [(2, 0.7), (2, 0.3), (4, 0.95)])
def test_parameters_and_error_rate_are_recovered(d, null_weight):
    scores, is_null = simulate_replicates(20_000, d, null_weight)
    scores[::50, 0] = np.nan
    result = idr(scores, higher_is_stronger=True)
    assert_allclose([result.null_weight, result.correlation], [null_weight, 0.8], atol=0.03)
    assert_allclose([result.mean, result.std], [2.5, 1.2], atol=0.2)
    assert_allclose(is_null[result.idr < 0.05].mean(), 0.05, atol=0.02)


def test_idr_depends_only_on_ranks_and_averages_local_idr():
    scores = simulate_replicates(500, 2)[0].round(1)
    result = idr(scores, higher_is_stronger=True)
    assert_array_equal(idr(np.exp(-scores), higher_is_stronger=False).idr, result.idr)
    assert_allclose(
        result.idr, [result.local_idr[result.local_idr <= v].mean() for v in result.local_idr]
    )


def test_noise_gives_no_discoveries():
    assert (idr(simulate_replicates(5000, 2, 1.0)[0], higher_is_stronger=True).idr < 0.05).sum() < 5


def find_discoveries(p_values):
    return idr(p_values, higher_is_stronger=False).idr < 0.05


@pytest.mark.parametrize("tied_value", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("tie_count", [2, 6, 30, 300, 2700])
@pytest.mark.parametrize(("column_count", "tied_column_count"), [(2, 1), (2, 2), (3, 2), (4, 4)])
def test_ties_in_noise_give_no_discoveries(column_count, tied_column_count, tie_count, tied_value):
    p_values = np.random.default_rng(tie_count).random((3000, column_count))
    p_values[:tie_count, :tied_column_count] = tied_value
    assert not find_discoveries(p_values).any()


def test_several_ties_and_missing_values_in_noise_give_no_discoveries():
    rng = np.random.default_rng(0)
    p_values = rng.random((3000, 3))
    p_values[:1000] = rng.choice([0.0, 0.3, 1 - 1e-9, 1.0], (1000, 1))
    p_values[rng.random(p_values.shape) < 0.1] = np.nan
    assert not find_discoveries(p_values).any()


@pytest.mark.parametrize("decimals", [1, 2, 3])
@pytest.mark.parametrize("tie_count", [6, 30, 300, 2700])
def test_weakest_ties_in_rounded_noise_give_no_discoveries(tie_count, decimals):
    p_values = np.random.default_rng(tie_count).random((3000, 2)).round(decimals)
    p_values[:tie_count] = 1.0
    assert not find_discoveries(p_values).any()


def test_table_of_only_point_masses_gives_no_discoveries():
    p_values = np.random.default_rng(0).random((200, 2))
    p_values[:100, 0] = p_values[100:, 1] = 1.0
    result = idr(p_values, higher_is_stronger=False)
    assert_array_equal(result.local_idr, 1.0)
    assert np.isnan(result.correlation)


@pytest.mark.parametrize("tied_value", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("tie_count", [2, 300, 10_000])
def test_appended_ties_do_not_change_the_other_rows(tie_count, tied_value):
    p_values = ndtr(-simulate_replicates(2000, 2)[0])
    expected = idr(p_values, higher_is_stronger=False).local_idr
    extended = np.vstack([p_values, np.full((tie_count, 2), tied_value)])
    local_idr = idr(extended, higher_is_stronger=False).local_idr
    assert_allclose(local_idr, np.r_[expected, np.ones(tie_count)], atol=1e-9)


def test_tie_in_one_replicate_counts_only_against_a_row():
    scores = simulate_replicates(2000, 2)[0]
    extra_rows = np.repeat([[-99.0, 4.0], [99.0, 1.0], [np.nan, 1.0]], 20, axis=0)
    extra_rows[:, 1] += np.tile(np.linspace(0, 1, 20), 3)
    result = idr(np.vstack([scores, extra_rows]), higher_is_stronger=True)
    weakest_tie, strongest_tie, missing = result.local_idr[2000:].reshape(3, 20)
    assert weakest_tie.min() > 0.99
    # The two groups have the same second score, up to their order within its rank.
    assert (strongest_tie > missing - 0.02).all()


@pytest.mark.parametrize(
    "coarsen",
    [
        pytest.param(np.round, id="integer scores"),
        pytest.param(lambda scores: ndtr(scores).round(1), id="p-values to 1 decimal"),
        pytest.param(lambda scores: ndtr(scores).round(2), id="p-values to 2 decimals"),
        pytest.param(lambda scores: ndtr(scores).round(4), id="p-values to 4 decimals"),
        pytest.param(lambda scores: np.maximum(scores, 0), id="weak half censored"),
        pytest.param(lambda scores: (scores > 1.5).astype(float), id="binary"),
    ],
)
def test_signal_is_found_in_coarse_scores(coarsen):
    scores, is_null = simulate_replicates(5000, 2)
    is_discovery = idr(coarsen(scores), higher_is_stronger=True).idr < 0.05
    assert is_discovery[~is_null].mean() > 0.65
    assert is_null[is_discovery].mean() < 0.07


def test_identical_replicates_are_reproducible():
    result = idr(simulate_replicates(500, 1)[0].repeat(2, axis=1), higher_is_stronger=True)
    assert result.idr.max() < 0.05


@pytest.mark.parametrize(
    ("scores", "higher_is_stronger", "message"),
    [
        (np.eye(6)[:, :1], True, "two or more"),
        (np.eye(3), True, "at least 5 rows"),
        (np.eye(6), "no", "True or False"),
    ],
)
def test_invalid_input_error_messages(scores, higher_is_stronger, message):
    with pytest.raises((ValueError, TypeError), match=message):
        idr(scores, higher_is_stronger=higher_is_stronger)


def test_u133_vs_exon_matches_the_r_analysis(data):
    p_values = pd.read_csv(data / "joint" / "u133VsExon.csv.gz")[["u133", "exon"]]
    result = idr(p_values, higher_is_stronger=False)
    parameters = [result.null_weight, result.mean, result.std, result.correlation]
    assert_allclose(parameters, [0.701, 1.769, 1.348, 0.771], atol=1e-3)
    assert abs((result.idr < 0.05).sum() - 3539) <= 10


@pytest.mark.parametrize("tied_value", [0.0, 1.0])
@pytest.mark.parametrize("tie_count", [6, 20_000])
def test_appended_ties_do_not_change_the_u133_vs_exon_discoveries(data, tie_count, tied_value):
    p_values = pd.read_csv(data / "joint" / "u133VsExon.csv.gz")[["u133", "exon"]].to_numpy()
    is_discovery = find_discoveries(np.vstack([p_values, np.full((tie_count, 2), tied_value)]))
    assert_array_equal(np.flatnonzero(is_discovery), np.flatnonzero(find_discoveries(p_values)))
