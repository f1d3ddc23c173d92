"""`history` and `relevance`."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from mdnreg import MDN, FixedKernelMDN, plot


def get_bar_lengths(ax):
    names = [label.get_text() for label in ax.get_yticklabels()]
    return dict(zip(names, (bar.get_width() for bar in ax.patches), strict=True))


@pytest.mark.parametrize("quantity", ["alpha", "gamma", "log_evidence", "nll"])
def test_history(sine_fit, ax, quantity):
    (line,) = plot.history(sine_fit[0], quantity, ax=ax).lines
    recorded = sine_fit[0].history_
    assert_array_equal(line.get_xydata().T, [recorded["iteration"], recorded[quantity]])


def test_early_stopping_history_defaults_to_validation_nll(sine_fit, ax):
    model = FixedKernelMDN(10, 5, regularization="early_stopping", random_state=0).fit(
        *sine_fit[1:]
    )
    (line,) = plot.history(model, ax=ax).lines
    assert_array_equal(line.get_ydata(), model.history_["validation_nll"])


def test_alpha_lines_are_labeled_with_feature_names(wind_fit, ax):
    model, X, _ = wind_fit
    lines = {line.get_label(): line for line in plot.history(model, "alpha", ax=ax).lines}
    assert len(lines) == len(model.alpha_)
    for column, name in enumerate(X):
        assert_array_equal(lines[name].get_ydata(), model.history_["alpha"][:, column])
    assert ax.get_yscale() == "log"


def test_relevance_bars_are_in_descending_order(wind_fit, ax):
    model, X, _ = wind_fit
    bar_lengths, relevances = (
        get_bar_lengths(plot.relevance(model, most=2, ax=ax)),
        model.feature_relevance_,
    )
    assert bar_lengths == {
        name: relevance for name, relevance in zip(X, relevances, strict=True) if name != "proxy"
    }
    assert list(bar_lengths.values()) == sorted(bar_lengths.values(), reverse=True)
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("transformer", "name"),
    [(StandardScaler(), "pressure"), (FunctionTransformer(np.asarray), "x1")],
)
def test_feature_names_propagate_through_a_pipeline(wind_fit, ax, transformer, name):
    _, X, y = wind_fit
    model = make_pipeline(transformer, MDN(1, 4, n_networks=1, random_state=0)).fit(X, y["speed"])
    assert next(iter(get_bar_lengths(plot.relevance(model, ax=ax)))) == name


def test_invalid_input_is_rejected(sine_fit):
    with pytest.raises(TypeError, match="must be an MDN"):
        plot.relevance(sine_fit[0])
    with pytest.raises(ValueError, match="quantity must be one of 'log_evidence'"):
        plot.history(sine_fit[0], "validation_nll")


def test_pyplot_is_imported_only_for_a_new_figure():
    script = """
import sys
from mdnreg import *
assert "matplotlib" not in sys.modules
import mdnreg, matplotlib.figure
normal = distributions.Mixture(1, 0, 1)
mdnreg.plot.density(normal, ax=matplotlib.figure.Figure().add_subplot())
assert "matplotlib.pyplot" not in sys.modules
matplotlib.use("agg")
assert mdnreg.plot.density(normal) is sys.modules["matplotlib.pyplot"].gca()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
