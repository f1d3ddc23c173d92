"""Plots of fitted models. They need matplotlib: ``pip install "mdnreg[plot]"``.

Each function draws on `ax`, or on a new pyplot figure, and returns that `Axes`; `corner` takes and
returns a `figure`. Models are passed as in `mdnreg.metrics`, and axes are labelled with the column
names.
"""

from mdnreg.plot._average_density import average_density
from mdnreg.plot._calibration import coverage_curve, pit_histogram
from mdnreg.plot._corner import corner
from mdnreg.plot._density import density, polar_density
from mdnreg.plot._density_map import density_map
from mdnreg.plot._joint import contours, idr_curve, pairs
from mdnreg.plot._training import history, relevance

__all__ = [
    "average_density",
    "contours",
    "corner",
    "coverage_curve",
    "density",
    "density_map",
    "history",
    "idr_curve",
    "pairs",
    "pit_histogram",
    "polar_density",
    "relevance",
]
