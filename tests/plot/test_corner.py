"""The panels, regions and labels of `corner`."""

import numpy as np
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose

from mdnreg import plot
from mdnreg.distributions import JointMixture, JointWarped, Mixture
from tests.distributions.test_joint_warped import COUNT, FLOOR, LOG


def get_regions(ax):
    return [group.get_paths()[0] for group in ax.collections if isinstance(group, ContourSet)]


def test_thin_distant_modes_have_their_exact_ellipses(figure):
    factors = np.linalg.cholesky([[1, 0.98], [0.98, 1]])
    dist = JointMixture([0.5, 0.5], [[-100, -100], [100, 100]], 1.0, correlation_factors=factors)
    assert plot.corner(dist, levels=0.5, figure=figure) is figure
    (region,) = get_regions(figure.axes[1])
    residuals = region.vertices - 100 * np.sign(region.vertices)
    radii = np.linalg.norm(np.linalg.solve(factors, residuals.T), axis=0)
    assert_allclose(radii, np.sqrt(2 * np.log(2)), rtol=0.03)


def test_names_come_from_model_or_its_distribution(figure, wind_fit):
    model, X, y = wind_fit
    left, right = figure.subfigures(1, 2)
    plot.corner(model, X, y, row=3, targets=["heading", "speed"], figure=left)
    plot.corner(model.predict_distribution(X)[3], figure=right)
    assert (left.axes[1].get_xlabel(), left.axes[1].get_ylabel()) == ("heading", "speed")
    assert (right.axes[1].get_xlabel(), right.axes[1].get_ylabel()) == ("speed", "heading")
    assert right.axes[1].get_ylim() == (0, 360)
    marker = left.axes[1].collections[-1].get_offsets()
    assert_allclose(marker, [[y["heading"][3] % 360, y["speed"][3]]])


def test_constrained_targets_stay_in_their_support(figure):
    dist = JointWarped(JointMixture([1.0], [[0.0, 1.0, 0.5]], 1.0), [LOG, COUNT, FLOOR])
    plot.corner(dist, [1.0, 2.0, 0.0], figure=figure)
    amount_count, amount_floor = figure.axes[1], figure.axes[3]
    assert all((path.vertices > 0).all() for path in get_regions(amount_floor))
    assert (amount_floor.collections[0].get_offsets()[:, 1] == 0).all()
    assert_allclose(
        np.concatenate([p.vertices for p in get_regions(amount_count)])[:, 1] % 1, 0.5, atol=1e-3
    )


def test_one_target_has_one_panel(figure):
    assert len(plot.corner(Mixture(1.0, 0.0, 1.0), figure=figure).axes) == 1


@pytest.mark.parametrize(
    "options", [{"row": 1}, {"targets": [0, 0]}, {"targets": [2]}, {"names": ["a"]}, {"levels": []}]
)
def test_invalid_option_raises(figure, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        plot.corner(JointMixture([1.0], [[0.0, 0.0]], 1.0), figure=figure, **options)
