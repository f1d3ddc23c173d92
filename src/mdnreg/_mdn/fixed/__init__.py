"""The network of the paper: radial basis functions that mix fixed kernels."""
