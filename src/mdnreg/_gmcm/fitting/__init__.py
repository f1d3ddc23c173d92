"""Fitting of Gaussian mixture copulas, and of the Gaussian mixtures that they start from."""
