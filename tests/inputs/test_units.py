"""Fits and distributions are equivariant to the units of the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg.distributions import Mixture
from support.entry_points import ESTIMATORS, IDR, SMALL, TEST, TRAIN, parametrize_over
from tests.inputs.cases import make_replicate_scores


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize(
    ("scale", "offset"), [([1e9, 1e-9, 1e9], 0), ([1e-9, 1e9, 1e-9], 0), (1, 1e9), (-3, 5)], ids=str
)
def test_score_is_invariant_to_units(entry, scale, offset):
    scale = np.broadcast_to(scale, 3)
    score = entry.score(entry.fit(TRAIN * scale + offset), TEST * scale + offset)
    shift = np.log(abs(scale[entry.density_columns])).sum()
    assert score + shift == pytest.approx(entry.baseline_score, abs=0.02)


@parametrize_over(IDR)
def test_idr_is_invariant_to_units(entry):
    rescaled = entry.fit(make_replicate_scores() * [1e-9, 1e9] + [0, 1e9])
    assert_array_equal(rescaled.idr, entry.fit(make_replicate_scores()).idr)


@parametrize_over(ESTIMATORS)
@pytest.mark.parametrize("powers", [(1, -30, 7), (200, 3, -200), (-200, -90, 200)], ids=str)
def test_scaling_by_powers_of_two_gives_identical_fit(entry, powers):
    scale = 2.0 ** np.array(powers)
    model, original = entry.fit(SMALL * scale), entry.fit(SMALL)
    assert_array_equal(
        entry.compute_scale_invariants(model, TEST * scale),
        entry.compute_scale_invariants(original, TEST),
    )
    shifted = entry.log_density(model, TEST * scale) + np.log(scale[entry.density_columns]).sum()
    assert_allclose(shifted, entry.log_density(original, TEST), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("scale", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_mixture_statistics_are_equivariant_to_units(scale, offset):
    means, scales = np.array([-3.0, 1]), np.array([0.5, 2])
    original = Mixture([0.3, 0.7], means, scales)
    rescaled = Mixture([0.3, 0.7], means * scale + offset, scales * scale)
    for statistic in (
        Mixture.mean,
        Mixture.mode,
        Mixture.median,
        lambda distribution: distribution.hdr(0.9),
    ):
        assert_allclose((statistic(rescaled) - offset) / scale, statistic(original), atol=1e-5)
    assert_allclose(rescaled.standard_deviation() / scale, original.standard_deviation(), rtol=1e-6)
    assert_allclose(rescaled.crps(offset) / scale, original.crps(0), rtol=1e-6)
    assert_allclose(rescaled.entropy() - np.log(scale), original.entropy(), rtol=1e-6)


@parametrize_over(ESTIMATORS)
def test_subnormal_scale_raises(entry):
    with pytest.raises(ValueError, match=r"^(y|X|X column 2) has a spread of .* Rescale it"):
        entry.fit(SMALL * [1, 1, 1e-320])
