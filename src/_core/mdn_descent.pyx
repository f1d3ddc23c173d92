"""Stochastic descent on the penalized loss of a network with adaptive kernels.

This is a module of its own because it alone is compiled with loop unrolling.
"""

include "mdn/descent.pxi"
