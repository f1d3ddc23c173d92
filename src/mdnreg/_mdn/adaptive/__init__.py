"""The MDN with adaptive kernels: its architecture, Laplace posterior and training."""
