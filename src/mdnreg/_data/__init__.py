"""Validation of user data, and datasets in memory, on disk or in Dask."""
