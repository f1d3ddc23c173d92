"""Arguments that are shaped like the result of `sample`, against a loop over the draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg.distributions import JointWarped, Warped
from mdnreg.distributions._rescaled import RescaledWarped
from tests.distributions import cases
from tests.distributions.test_joint_warped import COUNT, FLOOR, LOG

DISTRIBUTIONS = {
    "line": cases.make_random_mixture,
    "circle": lambda: cases.make_random_mixture(360),
    "point mass": lambda: Warped(cases.make_random_mixture(), FLOOR),
    "counts": lambda: Warped(cases.make_random_mixture(), COUNT),
    "rescaled": lambda: RescaledWarped(
        Warped(cases.make_random_mixture(), LOG), *np.linspace([-3, 1], [3, 2], cases.N_ROWS).T
    ),
    "joint": lambda: cases.make_joint_mixture([None, 360, None], True),
    "joint counts": lambda: JointWarped(cases.make_joint_mixture([None] * 2, True), [COUNT, FLOOR]),
    "joint log": lambda: JointWarped(cases.make_joint_mixture([None] * 2, False), [LOG, None]),
}


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("row_count", "shape"), [(20, (2, 3)), (20, (1,)), (2, (66,)), (1, (2, 3)), (3, (0,))]
)
def test_batch_matches_loop_over_draws(kind, row_count, shape):
    dist = DISTRIBUTIONS[kind]()[:row_count]
    draws = dist.sample(shape, rng=0)
    arguments = dict.fromkeys(["pdf", "logpdf", "pmf"], draws)
    if not kind.startswith("joint"):
        levels = np.random.default_rng(0).integers(0, 9, draws.shape) / 8
        arguments |= dict.fromkeys(["cdf", "ccdf", "logcdf", "logccdf", "crps"], draws)
        arguments |= dict.fromkeys(["icdf", "iccdf"] + ["tail_mean"] * (kind != "circle"), levels)
    for name, values in arguments.items():
        method = getattr(dist, name)
        result = method(values)
        assert result.shape == (*shape, row_count)
        for index in list(np.ndindex(shape))[:: 13 if shape == (66,) else 1]:
            assert_allclose(result[index], method(values[index]), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("kind", ["line", "point mass"])
def test_column_gives_vector(kind):
    dist = DISTRIBUTIONS[kind]()
    for name in "logpdf", "pmf", "logcdf", "icdf", "crps", "tail_mean":
        assert getattr(dist[:5], name)(np.zeros((5, 1))).shape == (5,)
        assert getattr(dist[0], name)(np.zeros((5, 1))).shape == (5,)
        assert getattr(dist[0], name)(np.zeros((5, 2))).shape == (5, 2)


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_batch_with_other_row_count_raises(kind):
    dist = DISTRIBUTIONS[kind]()
    with pytest.raises(ValueError, match="for each of the 4 rows"):
        dist[:4].logpdf(dist[:3].sample(4, rng=0))
    with pytest.raises(ValueError, match="With outer=True"):
        dist[:4].logpdf(dist[:4].sample(4, rng=0), outer=True)
