"""Margins that are estimated jointly with the dependence, where missingness would bias them."""
