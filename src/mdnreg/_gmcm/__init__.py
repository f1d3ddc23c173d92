"""Gaussian mixture copula models: the copula, the joint density and their estimators."""
