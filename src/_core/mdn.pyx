"""Training of networks with adaptive kernels, and prediction by either kind of network."""

include "mdn/features.pxi"
include "mdn/gradient.pxi"
include "mdn/fisher.pxi"
include "mdn/kfac_evidence.pxi"
include "mdn/predictive.pxi"
include "mdn/predictive_grid.pxi"
include "mdn/predictive_ensemble.pxi"
