"""Univariate mixtures on the real line or on the circle, with one mixture per row."""

include "mixture1d/evaluation.pxi"
include "mixture1d/global_mode.pxi"
include "mixture1d/modes.pxi"
include "mixture1d/entropy_crps.pxi"
include "mixture1d/lattice.pxi"
