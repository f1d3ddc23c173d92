"""Density estimates of one column, and splines from values to normal scores."""

include "kde/smoothing.pxi"
include "kde/spline.pxi"
include "kde/transform.pxi"
