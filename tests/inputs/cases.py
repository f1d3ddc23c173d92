"""The calls and data that the input tests share. All fits use default settings."""

import numpy as np
from matplotlib.figure import Figure

from mdnreg import plot
from support.entry_points import (
    CALLS,
    JOINT,
    POINTS,
    TARGET_KINDS,
    TEST,
    WEIGHTS,
    Call,
    flatten_result,
    make_metric_call,
    parametrize_over,
)

ALL = slice(None)


def capture_coordinates(plot_function, projection=None):
    """Wrap `plot_function` so that it returns the coordinates of every artist that it draws."""

    def draw_plot(*arguments, **options):
        ax = plot_function(*arguments, **options, ax=Figure().add_subplot(projection=projection))
        parts = []
        for panel in ax, *ax.child_axes:
            parts += [panel.viewLim.bounds, *(image.get_array() for image in panel.images)]
            parts += [line.get_path().vertices for line in (*panel.lines, *panel.patches)]
            for group in panel.collections:
                parts += [group.get_offsets(), *(path.vertices for path in group.get_paths())]
        return flatten_result(tuple(parts))

    return draw_plot


def capture_corner_coordinates(*arguments):
    """Return the coordinates of the regions and the marker of the first pair of targets."""
    return capture_coordinates(lambda ax: plot.corner(*arguments, figure=Figure()).axes[1])()


def make_gmcm_plot_call(plot_function, **options):
    def draw_plot(X):
        return capture_coordinates(plot_function)(JOINT["GMCM"].model, X, **options)

    return Call(draw_plot, {"X": POINTS}, nullable_arguments=("X",))


# Separate from `CALLS`, which also run on several threads, because matplotlib is not thread-safe.
PLOTS = {
    "plot.density": make_metric_call(capture_coordinates(plot.density), "MDN"),
    "plot.density of KDE": make_metric_call(capture_coordinates(plot.density), "KDE"),
    **{
        f"plot.density of {kind}": make_metric_call(capture_coordinates(plot.density), kind)
        for kind in TARGET_KINDS
    },
    "plot.polar_density": make_metric_call(
        capture_coordinates(plot.polar_density, "polar"), "circular"
    ),
    "plot.density_map": make_metric_call(
        capture_coordinates(plot.density_map), "FixedKernelMDN", feature=0, colorbar=False
    ),
    "plot.density_map of GMCM": make_metric_call(
        capture_coordinates(plot.density_map), "GMCM", nullable=("X",), feature=1, colorbar=False
    ),
    "plot.pit_histogram": make_metric_call(capture_coordinates(plot.pit_histogram), "MDN", WEIGHTS),
    "plot.coverage_curve": make_metric_call(
        capture_coordinates(plot.coverage_curve), "MDN", WEIGHTS
    ),
    "plot.average_density": make_metric_call(
        capture_coordinates(plot.average_density), "MDN", WEIGHTS
    ),
    "plot.corner": make_metric_call(capture_corner_coordinates, "two targets"),
    "plot.contours": make_gmcm_plot_call(plot.contours),
    "plot.pairs": make_gmcm_plot_call(plot.pairs, columns=[0, 1]),
}


def parametrize_over_calls(predicate):
    calls = {name: call for name, call in (CALLS | PLOTS).items() if predicate(call)}
    return parametrize_over(calls, "call")


def copy_with(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def score_last_column(entry, model, table=TEST):
    """Return the mean log density of the last column, given the other columns that are used."""
    return entry.predict_last_column(model, table).logpdf(table[:, -1]).mean()


def make_replicate_scores(n_rows=1000):
    """Return scores for `idr`, in which the first 30% of the rows are reproducible."""
    rng = np.random.default_rng(0)
    scores, n_signal = rng.normal(size=(n_rows, 2)), 3 * n_rows // 10
    scores[:n_signal] = 3 + 0.5 * scores[:n_signal] + rng.normal(size=(n_signal, 1))
    return scores
