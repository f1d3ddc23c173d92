"""The Gaussian mixture copula: its margins, likelihood, posterior and CDF."""

include "copula/standard_normal.pxi"
include "copula/reparameterization.pxi"
include "copula/margin_map.pxi"
include "copula/margin_likelihood.pxi"
include "copula/joint_likelihood.pxi"
include "copula/posterior.pxi"
include "copula/log_density.pxi"
