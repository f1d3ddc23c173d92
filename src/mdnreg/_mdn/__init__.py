"""The mixture density networks, with adaptive and with fixed kernels."""
