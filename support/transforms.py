"""Transforms that are the identity but for bounds, a lattice or one jump, so have closed forms."""

import numpy as np

from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg.distributions._schema import ColumnSchema

KNOT_RADIUS = 50.0


def _make_transform(schema, knots, latent_knots):
    knots, latent_knots = np.array(knots, float), np.array(latent_knots, float)
    table = TableMargin(0.0, 1.0, knots, latent_knots, np.ones(len(knots)), -np.inf, np.inf, True)
    return ColumnTransform(schema, table)


def make_clipping_transform(low=-np.inf, high=np.inf, **schema_options):
    """Return y = clip(t, low, high), with a point mass at each finite bound."""
    bounds = np.array([low, high], float)
    point_masses = bounds[np.isfinite(bounds)]
    schema = ColumnSchema(low=low, high=high, point_masses=point_masses, **schema_options)
    knots = [-KNOT_RADIUS, *point_masses, KNOT_RADIUS]
    return _make_transform(schema, knots, knots)


def make_lattice_transform(step=1.0, low=0.0):
    """Return y = max(t rounded to a multiple of step, low)."""
    schema = ColumnSchema(resolution=step, is_discrete=True, low=low)
    knots = [-KNOT_RADIUS, 0, KNOT_RADIUS]
    return _make_transform(schema, knots, knots)


def make_jump_transform(value, length):
    """Return y = t - clip(t - value, 0, length), which has a point mass at `value`."""
    knots = np.array([-KNOT_RADIUS, value, value, KNOT_RADIUS])
    schema = ColumnSchema(point_masses=np.array([value], float))
    return _make_transform(schema, knots, knots + length * np.array([0, 0, 1, 1]))
