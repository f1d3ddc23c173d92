"""The density of one row, on Cartesian or polar axes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mdnreg._gmcm.estimator import GMCM
from mdnreg._margins.diffusion_kde import DiffusionKDE
from mdnreg._utils.checks import check_number, check_positive
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.metrics._model_adapter import (
    Column,
    ModelAdapter,
    Univariate,
    count_rows,
    get_period,
    get_schema,
)
from mdnreg.plot._common import (
    CARTESIAN_TICKS,
    MODEL_COLOR,
    POLAR_TICKS,
    add_legend,
    create_density_adapter,
    get_or_create_axes,
    set_angle_ticks,
    subsample_rows,
)
from mdnreg.plot._point_masses import (
    draw_point_masses,
    draw_stems,
    get_point_masses,
    round_to_lattice,
    set_lattice_ticks,
)

# The curve is evaluated at this many evenly spaced points, and at as many quantiles.
N_CURVE_POINTS = 400
# The horizontal axis contains the highest-density region of this probability.
AXIS_RANGE_LEVEL = 0.995
# No tail of less probability extends the axis, since it would belong to a background kernel.
MIN_AXIS_TAIL = 1e-9
# Additional rug marks would overlap.
MAX_RUG_MARKS = 1000
# With more discrete values than this, the markers of their stems would overlap.
MAX_STEM_MARKERS = 60
# The curve stops this fraction of the axis short of a bound, where the density may be infinite.
BOUND_OFFSET = 1e-6
# The vertical axis ignores the density within this fraction of the horizontal axis from a bound,
# if it exceeds the maximum elsewhere by more than this factor.
BOUND_MARGIN, MAX_BOUND_DENSITY_RATIO = 0.02, 4.0
# The opacity of the region's area, and of the stems of discrete values outside the region.
SHADE_OPACITY = 0.35


@default_errstate
def density(
    model: Any,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    row: int = 0,
    target: Column | None = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Plot one row's density, with its highest-density region and its observed value.

    A discrete target is drawn as stems of probability. The point masses of a continuous one are
    stems too, on a second vertical axis.

    Parameters
    ----------
    model : estimator, Pipeline, fitted search or distribution
    X : array_like of shape (n, d)
        For a `DiffusionKDE` or a distribution, the optional observed values instead.
    y : array_like of shape (n,) or (n, c), optional
    row : int
        The index of the row.
    target : int or str, optional
        One of several targets, or the column that a GMCM predicts from the others.
    level : float
        The probability in the region, which may consist of several intervals.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import Mixture
    >>> ax = density(Mixture([0.7, 0.3], [0.0, 5.0], 1.0), ax=Figure().add_subplot())
    """
    curve = _DensityCurve.from_row(create_density_adapter(model, target), X, y, row, level)
    ax = get_or_create_axes(ax)
    ax.set(xlabel=curve.target_name, xlim=curve.limits)
    if curve.schema.is_discrete:
        curve.draw_discrete_values(ax)
        ax.set_ylabel("probability")
    else:
        curve.draw_density(ax)
        ax.set_ylabel("density")
    curve.draw_observations(ax)
    if period := get_period(curve.distribution):
        set_angle_ticks(ax.xaxis, period, CARTESIAN_TICKS)
    ax.set_ylim(bottom=0, auto=None)
    if density_limit := curve.find_density_limit():
        ax.set_ylim(top=density_limit)
    handles = ax.get_legend_handles_labels()[0]
    if len(point_masses := get_point_masses(curve.schema, *curve.limits)):
        handles.append(draw_point_masses(ax, point_masses, curve.distribution.pmf(point_masses)))
    add_legend(ax, handles=handles)
    return ax


@default_errstate
def polar_density(
    model: Any,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    row: int = 0,
    target: Column | None = None,
    level: float = 0.9,
    compass: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot `density` for an angle, on polar axes. Equal areas have equal probability.

    With `compass`, 0 is at the top and angles run clockwise, as bearings and clocks do. Without,
    0 is on the right and they run anticlockwise. The other parameters are those of `density`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import Mixture
    >>> wind = Mixture([0.7, 0.3], [350.0, 170.0], 15.0, period=360)
    >>> ax = polar_density(wind, ax=Figure().add_subplot(projection="polar"))
    """
    curve = _DensityCurve.from_row(create_density_adapter(model, target), X, y, row, level)
    if not (period := get_period(curve.distribution)):
        raise ValueError(f"{curve.target_name} is not an angle: the model has no period for it.")
    polar_ax: Any = get_or_create_axes(ax, "polar")
    polar_ax.set(theta_zero_location="N" if compass else "E", theta_direction=-1 if compass else 1)
    # The area of a sector is proportional to the square of its radius.
    curve.draw_density(polar_ax, axis_scale=2 * np.pi / period, exponent=0.5)
    curve.draw_observations(polar_ax, axis_scale=2 * np.pi / period)
    set_angle_ticks(polar_ax.xaxis, period, POLAR_TICKS, 2 * np.pi / period)
    polar_ax.grid(alpha=0.4)
    polar_ax.set(xlabel=curve.target_name, yticks=[], ylim=(0, 1.05 * polar_ax.dataLim.y1))
    add_legend(polar_ax, loc="upper left", bbox_to_anchor=(0.72, 0), borderaxespad=0, frameon=False)
    return polar_ax


@dataclass(frozen=True)
class _DensityCurve:
    """The content of a density plot.

    `intervals` is the (n_intervals, 2) highest-density region of probability `level`. An interval
    that contains the wrap-around point is split in two. `points` lie inside the support: values
    of a discrete target, and otherwise values that are not point masses.
    """

    target_name: str
    distribution: Univariate
    schema: ColumnSchema
    limits: tuple[float, float]
    points: Array
    level: float
    intervals: Array
    observed: Array

    @classmethod
    def from_row(cls, adapter: ModelAdapter, X: Any, y: Any, row: int, level: float) -> Self:
        adapter.require_one_target()
        level = check_positive("level", level, high=1)
        n_rows = count_rows(X) if adapter.is_conditional else len(adapter.predict_distribution(X))
        row = check_number("row", row, -n_rows, integer=True, high=n_rows) % n_rows
        distribution = adapter.predict_distribution(X, [row])
        observed = _get_row_observations(adapter, X, y, row, n_rows)
        intervals, schema = distribution.hdr(level)[0], get_schema(distribution)
        if period := get_period(distribution):
            low, high = 0.0, period
            observed, intervals = observed % period, _split_wrapped_interval(intervals, period)
        else:
            low, high = _compute_linear_limits(distribution, intervals, observed)
        points = _select_points(distribution, intervals, low, high)
        series = X if isinstance(adapter.model, DiffusionKDE) else None
        target_name = getattr(series, "name", None) or adapter.target_names[0]
        return cls(
            target_name, distribution, schema, (low, high), points, level, intervals, observed
        )

    @property
    def region_label(self) -> str:
        return f"{100 * self.level:g}% region"

    def find_density_limit(self) -> float | None:
        """Return the top of the vertical axis if the density diverges at a bound, else None."""
        if self.schema.is_discrete:
            return None
        distances = np.minimum(self.points - self.schema.low, self.schema.high - self.points)
        densities = self.distribution.pdf(self.points)
        interior_max = densities[distances > BOUND_MARGIN * np.ptp(self.limits)].max(initial=0)
        diverges = densities.max() > MAX_BOUND_DENSITY_RATIO * interior_max
        return 1.25 * interior_max if diverges else None

    def draw_discrete_values(self, ax: Axes) -> None:
        """Draw the probability of each value, opaque inside the region."""
        probabilities, values = self.distribution.pmf(self.points), self.points[:, None]
        starts, ends = self.intervals.T + self.schema.step * np.array([[-0.5], [0.5]])
        is_inside = ((values > starts) & (values < ends)).any(axis=1)
        style: dict[str, Any] = {
            "color": MODEL_COLOR,
            "has_markers": len(self.points) <= MAX_STEM_MARKERS,
        }
        for rows, options in (
            (is_inside, {"label": self.region_label}),
            (~is_inside, {"alpha": SHADE_OPACITY}),
        ):
            draw_stems(ax, self.points[rows], probabilities[rows], **style, **options)
        set_lattice_ticks(ax.xaxis, self.schema)

    def draw_density(self, ax: Axes, axis_scale: float = 1.0, exponent: float = 1.0) -> None:
        """Draw ``density ** exponent`` against ``axis_scale * value``."""
        ordinates = self.distribution.pdf(self.points) ** exponent
        (line,) = ax.plot(axis_scale * self.points, ordinates)
        # An interval of length 0 is a point mass, which has no area.
        for index, (low, high) in enumerate(self.intervals[np.ptp(self.intervals, axis=1) > 0]):
            is_inside = (self.points >= low) & (self.points <= high)
            ax.fill_between(
                axis_scale * self.points[is_inside],
                ordinates[is_inside],
                color=line.get_color(),
                alpha=SHADE_OPACITY,
                linewidth=0,
                label=None if index else self.region_label,
            )

    def draw_observations(self, ax: Axes, axis_scale: float = 1.0) -> None:
        style: dict[str, Any] = {"color": ax.xaxis.label.get_color(), "label": "observed"}
        positions = axis_scale * self.observed
        if len(positions) == 1:
            ax.axvline(positions[0], linestyle="--", linewidth=1.2, **style)
        elif len(positions):
            transform = ax.get_xaxis_transform()
            rug_extent = (0.95, 1) if ax.name == "polar" else (0, 0.04)
            ax.vlines(
                positions, *rug_extent, transform=transform, linewidth=0.5, alpha=0.4, **style
            )


def _select_points(distribution: Univariate, intervals: Array, low: float, high: float) -> Array:
    """Return the sorted points from `low` to `high` at which to evaluate `distribution`."""
    schema = get_schema(distribution)
    offset = BOUND_OFFSET * (high - low)
    low, high = max(low, schema.low), min(high, schema.high)
    # Quantiles are dense where the density is high, so they resolve the narrowest mode.
    quantiles = distribution.icdf(np.linspace(0, 1, N_CURVE_POINTS)[1:-1]).clip(low, high)
    points = np.r_[np.linspace(low, high, N_CURVE_POINTS), quantiles, intervals.ravel()]
    if schema.is_discrete:
        return np.unique(round_to_lattice(schema, points))
    points = points.clip(schema.low + offset, schema.high - offset)
    return np.unique(points + offset * np.isin(points, schema.point_masses))


def _get_row_observations(adapter: ModelAdapter, X: Any, y: Any, row: int, n_rows: int) -> Array:
    """Return the non-missing observation of `row`, or a sample of all if `n_rows` is 1."""
    observed = np.empty(0)
    if isinstance(adapter.model, GMCM):
        observed = adapter.get_gmcm_target_column(X)[[row], 0]
    elif (y if adapter.is_conditional else X) is not None:
        observed = adapter.get_observations(X, y)[:, 0]
        observed = observed[[row] if n_rows > 1 else subsample_rows(len(observed), MAX_RUG_MARKS)]
    return observed[~np.isnan(observed)]


def _split_wrapped_interval(intervals: Array, period: float) -> Array:
    """Replace the interval whose start exceeds its end, if any, by [0, end] and [start, period]."""
    for start, end in intervals[intervals[:, 0] > intervals[:, 1]]:
        unwrapped = intervals[intervals[:, 0] <= intervals[:, 1]]
        intervals = np.r_[[[0, end]], unwrapped, [[start, period]]]
    return intervals


def _compute_linear_limits(
    distribution: Univariate, intervals: Array, observed: Array
) -> tuple[float, float]:
    """Return axis limits that contain most of the probability, `intervals` and `observed`."""
    schema = get_schema(distribution)
    values = np.r_[distribution.hdr(AXIS_RANGE_LEVEL).ravel(), intervals.ravel()]
    if not np.ptp(values):
        # One value has nearly all the probability, so the axis shows where the remainder lies.
        tails = [
            distribution.cdf(values[0]) - distribution.pmf(values[0]),
            distribution.ccdf(values[0]),
        ]
        levels = np.maximum((1 - AXIS_RANGE_LEVEL) * np.array(tails), MIN_AXIS_TAIL)
        values = np.r_[values, distribution.icdf(levels[0]), distribution.iccdf(levels[1])]
    width = max(np.ptp(values), schema.step) or max(abs(values[0]), 1.0)
    # Distant outliers are excluded, since they would compress the curve to a vertical line.
    values = np.r_[values, observed[np.abs(observed - values.mean()) < 3 * width]]
    padding = max(0.1 * max(np.ptp(values), width), 0.6 * schema.step)
    # The axis extends past a bound only far enough to separate a stem there from the spine.
    overhang = max(0.3 * padding, 0.6 * schema.step)
    low = max(values.min() - padding, min(schema.low, values.min()) - overhang)
    high = min(values.max() + padding, max(schema.high, values.max()) + overhang)
    return low, high
