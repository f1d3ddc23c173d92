"""Distributions of single columns, each represented by its map from values to normal scores."""

from mdnreg._margins.estimate import METHODS
from mdnreg._margins.margin import Margin, create_margin_distribution
from mdnreg._margins.parametric import ScipyMargin
from mdnreg._margins.ranks import RankMargin
from mdnreg._margins.table import TableMargin

__all__ = [
    "METHODS",
    "Margin",
    "RankMargin",
    "ScipyMargin",
    "TableMargin",
    "create_margin_distribution",
]
