"""The settings among which the search selects, and the design that each of them defines."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.basis import RadialBasis, fit_centers, multiply_block
from mdnreg._mdn.fixed.design import Design
from mdnreg._mdn.fixed.grid import KernelAxis, KernelGrid
from mdnreg._mdn.fixed.metric import estimate_covariance, make_unsupervised_metrics
from mdnreg._mdn.fixed.proposals import Proposals, screen_inputs
from mdnreg._utils.limits import require_at_most, require_memory
from mdnreg._utils.types import Array

# Indices in `SearchSpace.metrics`. Any supervised metrics follow.
STANDARDIZED_METRIC, WHITENED_METRIC = range(2)


@dataclass(frozen=True)
class Hyperparameters:
    """The values that the user has fixed. The search selects those that are None."""

    n_kernels: tuple[int, ...] | None
    n_centers: int | None
    width: float | None
    whiten: bool | None
    # In kernel spacings.
    smoothness: float | None


@dataclass(frozen=True)
class Settings:
    """One point of the search space. Each tuple has one entry per target."""

    n_kernels: tuple[int, ...]
    density_adapted: tuple[bool, ...]
    # In lengths of the grid, so that its meaning does not depend on `n_kernels`.
    smoothness: tuple[float, ...]
    n_centers: int
    width: float
    metric_index: int


class Coordinate(NamedTuple):
    """A field of `Settings` and, if that field is a tuple, an index into it."""

    name: str
    target_index: int = 0


class SearchSpace:
    """The settings that `hyperparameters` allows, and the sample of rows that compares them."""

    def __init__(self, context: TrainingContext, hyperparameters: Hyperparameters) -> None:
        n_inputs, remedy = len(context.inputs), "Use fewer features, or MDN."
        require_at_most(n_inputs, defaults.MAX_INPUTS, "FixedKernelMDN", "encoded features", remedy)
        require_memory(8.0 * defaults.N_ARRAY_COPIES * n_inputs**2, "Choosing the metric", remedy)
        self.context, self._hyperparameters = context, hyperparameters
        self.sample = context.dataset.sample_batch(defaults.MAX_SEARCH_ROWS, context.rng)
        n_basis_rows = max(
            defaults.BASIS_SAMPLE_ROWS,
            defaults.BASIS_SAMPLE_ROWS_PER_CENTER * (hyperparameters.n_centers or 0),
        )
        self.basis_sample = self.sample.sample_batch(n_basis_rows, context.rng)
        self._seed = int(context.rng.integers(2**31))
        self._get_centers = cache(self._fit_centers)
        self._basis_inputs = context.inputs.encode(self.basis_sample.X)[0]
        self._covariance = estimate_covariance(self._basis_inputs, self.basis_sample.sample_weight)
        self.metrics = make_unsupervised_metrics(self._covariance)
        has_free_metric = hyperparameters.whiten is None and len(context.inputs) > 1
        self._proposals = Proposals([])
        if has_free_metric or (hyperparameters.width is None and len(context.inputs)):
            self._proposals = screen_inputs(
                context, self.sample, self._covariance, self._seed, with_metrics=has_free_metric
            )
        self.metrics += self._proposals.metrics

    def list_initial_settings(self) -> list[Settings]:
        """Return one starting point for each metric, with the most promising first."""
        is_whitened = self._hyperparameters.whiten is not False
        indices = [*range(WHITENED_METRIC + 1, len(self.metrics))]
        indices.append(WHITENED_METRIC if is_whitened else STANDARDIZED_METRIC)
        return [self._make_initial_settings(index) for index in indices]

    def make_narrow_settings(self, settings: Settings) -> Settings | None:
        """Return `settings` with a basis that resolves a term of high frequency, if one matters."""
        entry = self._proposals.high_frequency_term
        if self._hyperparameters.width or entry is None:
            return None
        metric, index = self.metrics[settings.metric_index], entry.term.input_indices[0]
        # A uniform variable's range is the root of 12 times its variance.
        variance = np.sum(metric.matrix[:, index] ** 2) * self._covariance[index, index]
        half_cycle = float(np.sqrt(12 * variance)) / entry.frequency
        width = max(defaults.WIDTH_PER_HALF_CYCLE * half_cycle, defaults.MIN_WIDTH)
        if width > defaults.MAX_RESTART_WIDTH:
            return None
        lengths = np.sqrt(12 * metric.compute_axis_variances(self._covariance)) / width
        n_centers = min(
            defaults.CENTERS_PER_WIDTH * np.prod(np.maximum(lengths, 1)),
            defaults.MAX_RESTART_CENTERS // len(self.context.targets) ** 2,
            len(self.basis_sample) // defaults.MIN_ROWS_PER_CENTER,
        )
        return replace(
            settings,
            width=round(width, defaults.SETTING_DECIMALS),
            n_centers=self._hyperparameters.n_centers or max(int(n_centers), settings.n_centers),
        )

    def _make_initial_settings(self, metric_index: int) -> Settings:
        fixed, n_targets = self._hyperparameters, len(self.context.targets)
        # Tempered rows still resolve as much detail, and their smaller gains end a search early.
        row_count = max(self.sample.weight_sum, len(self.sample))
        n_inputs = max(len(self.context.inputs), 1)
        if metric_index > WHITENED_METRIC:
            n_inputs = len(self.metrics[metric_index].matrix)
        kernels_per_target = np.clip(
            defaults.KERNEL_COUNT_FACTOR * row_count**defaults.KERNEL_COUNT_EXPONENT,
            defaults.MIN_INITIAL_KERNELS,
            defaults.MAX_INITIAL_KERNELS[n_targets],
        )
        n_kernels = fixed.n_kernels or tuple(
            min(int(kernels_per_target), self._get_max_kernels(index)) for index in range(n_targets)
        )
        n_centers = np.clip(
            row_count**defaults.CENTER_COUNT_EXPONENT * n_inputs**0.5,
            defaults.MIN_CENTERS,
            defaults.MAX_INITIAL_CENTERS[n_targets],
        )
        return self._apply_fixed_smoothness(
            Settings(
                n_kernels=n_kernels,
                density_adapted=(False,) * n_targets,
                smoothness=(defaults.INITIAL_SMOOTHNESS[n_targets],) * n_targets,
                n_centers=fixed.n_centers or int(n_centers),
                width=fixed.width or defaults.INITIAL_WIDTH,
                metric_index=metric_index,
            )
        )

    def list_free_coordinates(self) -> list[Coordinate]:
        """Return the coordinates that the user has not fixed, in order of their typical effect."""
        fixed, target_indices = self._hyperparameters, range(len(self.context.targets))
        coordinates = []
        if fixed.whiten is None and len(self.context.inputs) > 1:
            coordinates.append(Coordinate("metric_index"))
        if fixed.n_kernels is None:
            coordinates += [Coordinate("density_adapted", index) for index in target_indices]
            coordinates += [Coordinate("n_kernels", index) for index in target_indices]
        if fixed.width is None:
            coordinates.append(Coordinate("width"))
        if fixed.smoothness is None:
            coordinates += [Coordinate("smoothness", index) for index in target_indices]
        if fixed.n_centers is None:
            coordinates.append(Coordinate("n_centers"))
        return coordinates

    def generate_steps(
        self, start: Settings, coordinate: Coordinate, direction: int
    ) -> Iterator[Settings]:
        """Yield settings in which `coordinate` moves geometrically from its value in `start`.

        `direction` is 1 to increase it or -1 to decrease it. A Boolean is negated in either case.
        """
        name, index = coordinate
        field = getattr(start, name)
        initial_value = field[index] if isinstance(field, tuple) else field
        values: list[Any]
        if name == "metric_index":
            values, low, high = [STANDARDIZED_METRIC], 0.0, 0.0
        elif isinstance(initial_value, bool):
            values, low, high = [not initial_value], 0.0, 1.0
        else:
            ratio, low, high = self._get_ratio_and_bounds(start, coordinate)
            steps = range(1, defaults.MAX_LINE_SEARCH_STEPS + 1)
            scaled = [initial_value * ratio ** (direction * step) for step in steps]
            values = [type(initial_value)(round(v, defaults.SETTING_DECIMALS)) for v in scaled]
        for value in values:
            if not low <= value <= high:
                return
            if isinstance(field, tuple):
                value = (*field[:index], value, *field[index + 1 :])
            yield self._apply_fixed_smoothness(replace(start, **{name: value}))

    def build_design(self, settings: Settings) -> Design:
        targets = self.context.targets
        n_kernels = float(np.prod(settings.n_kernels, dtype=float))
        _require_training_memory(
            max(settings.n_kernels) + settings.n_centers,
            defaults.N_ARRAY_COPIES * n_kernels * defaults.TABLE_ROWS,
        )
        columns = zip(targets.columns, settings.n_kernels, settings.density_adapted, strict=True)
        grid = KernelGrid(targets, tuple(KernelAxis.from_target(*column) for column in columns))
        kernel_basis = grid.compute_kernel_basis(settings.smoothness)
        n_outputs = len(grid) if kernel_basis is None else kernel_basis.shape[1]
        _require_training_memory(n_outputs * (settings.n_centers + 1), n_kernels * n_outputs**2)
        centers = self._get_centers(settings.n_centers, settings.metric_index)
        basis = RadialBasis(self.metrics[settings.metric_index].matrix, centers, settings.width)
        return Design.from_sample(self.context.inputs, basis, grid, kernel_basis, self.basis_sample)

    def _get_ratio_and_bounds(
        self, settings: Settings, coordinate: Coordinate
    ) -> tuple[float, float, float]:
        """Return the step ratio, the minimum and the maximum of a numeric coordinate."""
        name, index = coordinate
        max_kernels = self._get_max_kernels(index)
        max_centers = len(self.basis_sample) // defaults.MIN_ROWS_PER_CENTER
        min_smoothness = defaults.MIN_SMOOTHNESS_SPACINGS / settings.n_kernels[index]
        return {
            "n_kernels": (defaults.KERNEL_COUNT_RATIO, defaults.MIN_KERNELS, max_kernels),
            "n_centers": (defaults.CENTER_COUNT_RATIO, defaults.MIN_CENTERS, max_centers),
            "width": (defaults.WIDTH_RATIO, defaults.MIN_WIDTH, defaults.MAX_WIDTH),
            "smoothness": (defaults.SMOOTHNESS_RATIO, min_smoothness, defaults.MAX_SMOOTHNESS),
        }[name]

    def _fit_centers(self, n_centers: int, metric_index: int) -> Array:
        points = multiply_block(self.metrics[metric_index].matrix, self._basis_inputs)
        return fit_centers(points, self.basis_sample.sample_weight, n_centers, self._seed)

    def _get_max_kernels(self, target_index: int) -> int:
        """Return the count beyond which kernels outnumber the rows or reach their minimum scale."""
        targets = self.context.targets
        target = targets.columns[target_index]
        limit = defaults.MAX_KERNELS[len(targets)]
        max_kernels = int(np.clip(self.sample.weight_sum, defaults.MIN_KERNELS, limit))
        min_scale = defaults.MIN_SCALE_PER_RESOLUTION * target.resolution
        min_spacing = min_scale / defaults.OPTIMAL_SCALE_PER_SPACING
        if not min_spacing:
            return max_kernels
        return int(np.clip(target.span / min_spacing + 2, defaults.MIN_KERNELS, max_kernels))

    def _apply_fixed_smoothness(self, settings: Settings) -> Settings:
        """Convert a smoothness that the user has fixed from kernel spacings to grid lengths."""
        if (spacings := self._hyperparameters.smoothness) is None:
            return settings
        return replace(settings, smoothness=tuple(spacings / size for size in settings.n_kernels))


def _require_training_memory(matrix_order: float, n_other_values: float) -> None:
    """Raise unless square matrices of `matrix_order` and `n_other_values` doubles fit in memory."""
    require_memory(
        8 * (defaults.N_SQUARE_MATRICES * float(matrix_order) ** 2 + n_other_values),
        "A network of this size",
        "Lower n_kernels or n_centers, or raise kernel_smoothness.",
    )
