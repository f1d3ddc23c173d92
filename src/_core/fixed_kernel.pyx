"""The fixed-kernel network: kernel tables, derivatives of the loss, and gamma."""

include "fixed_kernel/kernels.pxi"
include "fixed_kernel/derivatives.pxi"
include "fixed_kernel/single_precision.pxi"
include "fixed_kernel/eigenvalues.pxi"
