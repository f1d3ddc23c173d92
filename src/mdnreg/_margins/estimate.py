"""Nonparametric margins: the schema of a column, a smooth estimate, and its point masses."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from mdnreg._data.angles import find_cut
from mdnreg._data.bounds import infer_bounds
from mdnreg._data.column_options import ColumnOptions
from mdnreg._data.repeated_values import find_repeated_values
from mdnreg._data.schema import infer_schema
from mdnreg._margins.adaptive import fit_adaptive_margin
from mdnreg._margins.bandwidth import select_bandwidth, widen_bandwidth_for_divergence
from mdnreg._margins.circular import fit_periodic_margin
from mdnreg._margins.column import Column
from mdnreg._margins.defaults import CELLS_PER_BANDWIDTH, KERNEL_RADIUS_CELLS
from mdnreg._margins.gaussian import fit_gaussian_kde_margin
from mdnreg._margins.pilot import fit_kernel_pilot
from mdnreg._margins.pilot_search import fit_mixture_pilot
from mdnreg._margins.point_masses import add_point_masses, estimate_discrete_jumps
from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg.distributions._domain import unwrap_angles
from mdnreg.distributions._schema import ColumnSchema

METHODS = ("auto", "diffusion", "adaptive")


@dataclass(frozen=True)
class MarginEstimator:
    """Estimates the distribution of a non-constant `column` whose values follow `schema`."""

    column: Column
    schema: ColumnSchema
    # The values of a circular column lie in one period from this angle.
    cut: float = 0.0

    @classmethod
    def from_options(cls, column: Column, options: ColumnOptions, label: str) -> Self:
        """Infer what `options` leave open. The caller checks the values against given bounds."""
        if period := options.period:
            cut = find_cut(column.x, column.sample_weight, period)
            angles = unwrap_angles(column.x, cut, period)
            column = Column(angles, column.sample_weight, column.rows_per_weight)
            values = column.distinct_value_counts[0]
            if len(values) == 1:
                raise ValueError(f"{label} is constant modulo period={period:g}.")
            return cls(column, infer_schema(values, column.row_counts, options, label), cut)
        schema = _infer_column_schema(column, options, label)
        low, high = schema.low - schema.step / 2, schema.high + schema.step / 2
        if column.min_value < low or column.max_value > high:
            # An inferred bound may exclude a single outlier.
            column = column.select_rows((column.x >= low) & (column.x <= high))
        return cls(column, schema)

    def add_repeated_values(self) -> Self:
        """Make every repeated value a point mass, if the column consists mostly of such values."""
        schema = self.schema
        if schema.is_discrete or schema.period or self.column.untied_sample:
            return self
        values = find_repeated_values(self.column.x, schema.resolution)
        values = np.intersect1d(values, self.column.distinct_value_counts[0])
        point_masses = np.union1d(schema.point_masses, values)
        return replace(self, schema=replace(schema, point_masses=point_masses))

    @cached_property
    def smooth_column(self) -> Column:
        """The values that are not point masses, on the support of their density."""
        column, schema = self.column, self.schema
        if len(schema.point_masses):
            values, counts = column.distinct_value_counts
            is_smooth = ~np.isin(values, schema.point_masses)
            if is_smooth.sum() > 1 and column.rows_per_weight == 1:
                column = Column(values[is_smooth], counts[is_smooth])
            elif is_smooth.sum() > 1:
                nearest = (values[:-1] / 2 + values[1:] / 2).searchsorted(column.x)
                column = column.select_rows(is_smooth[nearest])
        if schema.period:
            return column.with_support(self.cut, self.cut + schema.period, schema.resolution)
        padding = schema.step / 2
        return column.with_support(schema.low - padding, schema.high + padding, schema.resolution)

    @cached_property
    def bandwidth(self) -> float:
        column = self.smooth_column
        return widen_bandwidth_for_divergence(column, select_bandwidth(column))

    def estimate_margin(self, method: str) -> TableMargin | ColumnTransform:
        """Return the map to normal scores, which is a plain table if the schema is unconstrained.

        "diffusion" uses one bandwidth. The other methods use the adaptive diffusion, whose pilot is
        a kernel estimate for "adaptive" and an average of Gaussian mixtures for "auto".
        """
        if self.schema.period:
            table = fit_periodic_margin(self.smooth_column, partial(self._fit_table, method))
        else:
            table = self._fit_table(method, self.smooth_column)
            if self.schema.is_unconstrained:
                return table
        return ColumnTransform(self.schema, self._add_jumps(table))

    def estimate_categorical_margin(self) -> ColumnTransform:
        """Give each code its frequency. Codes have no order, so they are not smoothed."""
        table = self._fit_table("auto", self.smooth_column)
        values, counts = self.column.distinct_value_counts
        return ColumnTransform(
            self.schema, add_point_masses(table, values, counts, self._unseen_weight)
        )

    @property
    def _unseen_weight(self) -> float:
        """The weight that is left for new values if each observed one is exact: half a row's."""
        return self.column.weight_sum / (2 * len(self.column.x))

    def _fit_table(self, method: str, column: Column) -> TableMargin:
        if method == "diffusion":
            return self._open_distant_bounds(fit_gaussian_kde_margin(column, self.bandwidth))
        fit_pilot = fit_mixture_pilot if method == "auto" else fit_kernel_pilot
        return fit_adaptive_margin(column, fit_pilot)

    def _open_distant_bounds(self, table: TableMargin) -> TableMargin:
        """Give `table` power-law tails towards inferred bounds that no kernel reaches.

        A tail that ends at a distant bound decays exponentially, which leaves a later outlier
        almost no density. The schema still holds the bound.
        """
        schema, column = self.schema, self.smooth_column
        if schema.is_unconstrained or schema.bounds_are_given or schema.is_discrete:
            return table
        radius = self.bandwidth * KERNEL_RADIUS_CELLS / CELLS_PER_BANDWIDTH
        if column.min_value - radius > schema.low and schema.low not in schema.point_masses:
            table = replace(table, low=-np.inf)
        if column.max_value + radius < schema.high and schema.high not in schema.point_masses:
            table = replace(table, high=np.inf)
        return table

    def _add_jumps(self, table: TableMargin) -> TableMargin:
        schema = self.schema
        if not (schema.is_discrete or len(schema.point_masses)):
            return table
        values, counts = self.column.distinct_value_counts
        if schema.is_discrete:
            jumps, table_weight = estimate_discrete_jumps(table, schema, values, counts)
            return add_point_masses(table, values, jumps, table_weight)
        is_mass = np.isin(values, schema.point_masses)
        table_weight = counts[~is_mass].sum() or self._unseen_weight
        return add_point_masses(table, values[is_mass], counts[is_mass], table_weight)


def _infer_column_schema(column: Column, options: ColumnOptions, label: str) -> ColumnSchema:
    """Return the schema. Without ties, only the bounds are inferred, which needs no full sort."""
    if not options.discrete and (sample := column.untied_sample):
        low, high = options.bounds or infer_bounds(*sample, np.empty(0), 0.0, False)
        return ColumnSchema(low=low, high=high, bounds_are_given=options.bounds is not None)
    values, counts = column.distinct_value_counts[0], column.row_counts
    if not options.discrete and len(values) == len(column.x) and counts.max() <= 1:
        options = replace(options, discrete=False, resolution=0.0)
    schema = infer_schema(values, counts, options, label)
    # A kernel estimate has a density on its bound, so a single value there is not a point mass.
    is_repeated = counts[values.searchsorted(schema.point_masses)] > counts.min()
    return replace(schema, point_masses=schema.point_masses[is_repeated])
