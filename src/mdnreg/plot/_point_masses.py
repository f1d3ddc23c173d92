"""Values that have a probability of their own, which are drawn apart from the density."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from mdnreg._utils.types import Array
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema
from mdnreg.plot._common import ACCENT_COLOR, REFERENCE_COLOR

# This identifies the second vertical axis among the axes of a figure.
TWIN_LABEL = "point masses"
# That axis reaches at least this probability, so that a negligible point mass has a short stem.
MIN_PROBABILITY_LIMIT = 0.1


def get_point_masses(schema: ColumnSchema, low: float = -np.inf, high: float = np.inf) -> Array:
    """Return the point masses of a continuous column from `low` to `high`."""
    values = np.empty(0) if schema.is_discrete else schema.point_masses
    return values[(values >= low) & (values <= high)]


def round_to_lattice(schema: ColumnSchema, values: Array) -> Array:
    """Return the nearest lattice values of a discrete column, or `values` for any other."""
    if not schema.is_discrete:
        return values
    return schema.offset + np.rint((values - schema.offset) / schema.step) / (1 / schema.step)


def move_off_point_masses(schema: ColumnSchema, values: Array) -> Array:
    """Replace each point mass in `values` by an adjacent number, which has a density."""
    neighbors = np.nextafter(values, np.where(values < schema.high, np.inf, -np.inf))
    return np.where(np.isin(values, get_point_masses(schema)), neighbors, values)


def compute_bin_edges(schema: ColumnSchema, low: float, high: float, max_bins: int) -> Array:
    """Return the edges of equal bins that cover the part of [low, high] inside the support.

    Each bin of a discrete column holds the same number of its values.
    """
    if low < schema.high and high > schema.low:
        low, high = max(low, schema.low), min(high, schema.high)
    if not schema.is_discrete:
        return np.linspace(low, high, max_bins + 1)
    first, last = round_to_lattice(schema, np.array([low, high]))
    n_values = np.rint((last - first) / schema.step) + 1
    values_per_bin = np.ceil(n_values / max_bins - LATTICE_TOLERANCE)
    bin_indices = np.arange(np.ceil(n_values / values_per_bin) + 1)
    return first + schema.step * (values_per_bin * bin_indices - 0.5)


def set_lattice_ticks(axis: Axis, schema: ColumnSchema, n_bins: Any = "auto") -> None:
    """Restrict the ticks of `axis` to integers, if the column has no other values."""
    if schema.is_discrete and not (schema.step % 1 or schema.offset % 1):
        axis.set_major_locator(MaxNLocator(n_bins, integer=True, steps=[1, 2, 5, 10]))


def draw_stems(
    ax: Axes,
    values: Array,
    tops: Array,
    *,
    bottom: float = 0.0,
    has_markers: bool = True,
    **style: Any,
) -> Artist:
    """Draw a vertical line from `bottom` at each of `values`, and return the lines."""
    if has_markers:
        marker_style: dict[str, Any] = style | {"label": None}
        ax.plot(values, tops, "o", markersize=4, **marker_style)
    return ax.vlines(values, bottom, tops, linewidth=2 if has_markers else 1, **style)


def draw_point_masses(
    ax: Axes, values: Array, probabilities: Array, observed_fractions: Array | None = None
) -> Artist:
    """Draw stems on a second vertical axis, which later calls reuse. Return a legend handle."""
    siblings = ax.get_shared_x_axes().get_siblings(ax)
    twins = [
        other
        for other in siblings
        if other.get_label() == TWIN_LABEL and other.bbox.bounds == ax.bbox.bounds
    ]
    twin: Any = twins[0] if twins else ax.twinx()
    twin.set_label(TWIN_LABEL)
    if observed_fractions is not None:
        twin.vlines(values, 0, observed_fractions, color=REFERENCE_COLOR, linewidth=6)
    label = "point mass" if len(values) == 1 else "point masses"
    handle = draw_stems(twin, values, probabilities, color=ACCENT_COLOR, label=label)
    twin.set_ylim(0, max(1.05 * twin.dataLim.y1, MIN_PROBABILITY_LIMIT))
    twin.set_ylabel("probability", color=ACCENT_COLOR)
    return handle


def format_point_mass_label(name: str, values: Array, probabilities: Array) -> str:
    """Return a legend entry with the range of `probabilities`."""
    extremes = dict.fromkeys(f"{p:.2f}" for p in (probabilities.min(), probabilities.max()))
    event = f"{name} = {values[0]:g}" if len(values) == 1 else f"{name} = point mass"
    return f"P({event}): {' to '.join(extremes)}"
