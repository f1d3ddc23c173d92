"""The cut that opens a circular column into an interval of one period."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.near_ties import merge_near_ties
from mdnreg._utils.types import Array
from mdnreg.distributions._domain import unwrap_angles, wrap_angles

# The Fourier coefficients of the wrapped Cauchy kernel that finds the lowest density. Its half
# width is 16 degrees, and its heavy tails also rank the gaps that hold no values.
CUT_KERNEL_COEFFICIENTS = 0.75 ** np.arange(1, 33)
# This many rows of a dataset locate the lowest density to well within the kernel's width.
MAX_CUT_SAMPLE_ROWS = 20_000


def find_cut(angles: Array, sample_weight: Array | None, period: float) -> float:
    """Return the midpoint of adjacent `angles` at which the density is lowest, in (0, period].

    It rotates with the angles, and is never one of them.
    """
    values, indices = np.unique(wrap_angles(angles, period), return_inverse=True)
    values, counts = merge_near_ties(values, np.bincount(indices, sample_weight).astype(float))
    midpoints = values + np.diff(values, append=values[0] + period) / 2
    phases, midpoint_phases = np.exp(2j * np.pi / period * np.array([values, midpoints]))
    powers, moments = counts.astype(complex), [0j]
    for coefficient in CUT_KERNEL_COEFFICIENTS:
        powers /= phases
        moments.append(coefficient * powers.sum())
    density = np.polynomial.polynomial.polyval(midpoint_phases, moments).real
    return float(midpoints[density.argmin()] % period) or period


def unwrap_columns(dataset: ChunkedDataset, periods: Sequence[float | None]) -> ChunkedDataset:
    """Return `dataset` with the angles of each circular column in one period from its cut.

    Ties and serial correlations then do not depend on the direction that is 0.
    """
    if not any(periods):
        return dataset
    sample, circles = dataset.sample_batch(MAX_CUT_SAMPLE_ROWS, np.random.default_rng(0)), {}
    for j, (x, period) in enumerate(zip(sample.X.T, periods, strict=True)):
        if period and (is_observed := ~np.isnan(x)).any():
            circles[j] = find_cut(x[is_observed], sample.sample_weight[is_observed], period), period
    return dataset.transform_chunks(partial(_unwrap_chunk, circles))


def _unwrap_chunk(circles: dict[int, tuple[float, float]], chunk: Chunk) -> Chunk:
    """Unwrap the columns in `circles`, which maps an index to a cut and a period."""
    X = chunk.X.astype(np.float64)
    for j, (cut, period) in circles.items():
        X[chunk.mask, j] = unwrap_angles(X[chunk.mask, j], cut, period)
    return replace(chunk, X=X)
