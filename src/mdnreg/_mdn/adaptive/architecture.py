"""The layers of a network, the groups of its prior, and its initial weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.head import Head, HeadLayout
from mdnreg._optimize.prior import BIAS_GROUP, Prior
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Indices

# MAX_BLOCKS of `src/_core/mdn/layers.pxd`, less the output layer and the skip connection.
MAX_HIDDEN_LAYERS = 7
# The inputs that screening found relevant, and the others. With a prior for each input, the
# evidence would prune a signal that is spread thinly over many.
SKIP_GROUP_NAMES = "linear weights of relevant inputs", "linear weights of other inputs"


@dataclass(frozen=True)
class NetworkLayout:
    """The description of a network that the core reads."""

    # The number of inputs, followed by the width of each layer.
    layer_sizes: tuple[int, ...]
    block_shapes: list[tuple[int, int]]
    # The first output that the skip connection adds to, and the distance to the next.
    skip_start: int
    skip_stride: int
    head: HeadLayout


@dataclass(frozen=True)
class Architecture(PickleFieldsMixin):
    """A multilayer perceptron with a mixture head, and optionally a linear skip connection.

    `src/_core/mdn/layers.pxd` defines the order of the weights.
    """

    # For each input, the index of the column of X that it encodes.
    input_columns: Indices
    hidden_sizes: tuple[int, ...]
    head: Head
    # For each input, the index in SKIP_GROUP_NAMES of its weights in the skip connection, which
    # adds to the mean that the kernels share. None if there is no such connection.
    skip_groups: Indices | None = None

    @property
    def has_skip(self) -> bool:
        return self.skip_groups is not None

    @cached_property
    def layer_sizes(self) -> tuple[int, ...]:
        return len(self.input_columns), *self.hidden_sizes, self.head.n_outputs

    @cached_property
    def block_shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's matrix, followed by that of any skip connection."""
        shapes = [(width, n_inputs + 1) for n_inputs, width in pairwise(self.layer_sizes)]
        return shapes + [(len(self.head.targets), len(self.input_columns))] * self.has_skip

    @cached_property
    def layout(self) -> NetworkLayout:
        head = self.head
        skip_start = int(head.mean_starts[0])
        return NetworkLayout(
            self.layer_sizes, self.block_shapes, skip_start, head.n_kernels, head.layout
        )

    @cached_property
    def _block_offsets(self) -> list[int]:
        return np.cumsum([0, *(rows * columns for rows, columns in self.block_shapes)]).tolist()

    @property
    def n_weights(self) -> int:
        return self._block_offsets[-1]

    def split_by_block(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Return each block's matrix as a view of `values`, which has one entry per weight."""
        blocks = zip(pairwise(self._block_offsets), self.block_shapes, strict=True)
        return [values[start:stop].reshape(shape) for (start, stop), shape in blocks]

    def split_by_layer(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Like `split_by_block`, without the skip connection."""
        return self.split_by_block(values)[: len(self.hidden_sizes) + 1]

    @cached_property
    def group_names(self) -> list[str]:
        layer_names = [f"layer {layer + 1}" for layer in range(len(self.hidden_sizes))]
        return [
            *(f"feature {column}" for column in np.unique(self.input_columns)),
            *(f"{name} weights" for name in layer_names[1:]),
            *(f"{name} biases" for name in layer_names),
            *self.head.group_names,
            *SKIP_GROUP_NAMES * self.has_skip,
        ]

    @cached_property
    def _feature_indices(self) -> Indices:
        """For each input, the index of its column among the columns that are encoded."""
        return np.unique(self.input_columns, return_inverse=True)[1]

    @property
    def _n_features(self) -> int:
        return int(self._feature_indices.max(initial=-1)) + 1

    @cached_property
    def _group_indices(self) -> Indices:
        """For each weight, its index in `group_names`."""
        n_features, depth = self._n_features, len(self.hidden_sizes)
        first_bias_group = n_features + depth - 1
        groups = np.empty(self.n_weights, dtype=np.intp)
        *hidden_layers, output_layer = self.split_by_layer(groups)
        for layer, matrix in enumerate(hidden_layers):
            matrix[:, :-1] = n_features + layer - 1 if layer else self._feature_indices
            matrix[:, -1] = first_bias_group + layer
        output_layer[:, :-1] = first_bias_group + depth + self.head.group_indices[:, None]
        output_layer[:, -1] = BIAS_GROUP
        if self.skip_groups is not None:
            first_group = len(self.group_names) - len(SKIP_GROUP_NAMES)
            self.split_by_block(groups)[-1][:] = first_group + self.skip_groups
        return groups

    def make_prior(
        self,
        weight_sum: float,
        alpha: float | None = None,
        prior_precision_factors: Array | float = 1.0,
        skip_weights: Array | None = None,
    ) -> Prior:
        """Return a prior with one alpha for each of `group_names`.

        `weight_sum` is the sum of the sample weights. If `alpha` is None, the alphas suit
        standardized inputs, with each input's multiplied by its `prior_precision_factors` entry.
        Those of a skip connection suit its initial `skip_weights`.
        """
        depth, precision = len(self.hidden_sizes), defaults.HIDDEN_PRECISION_PER_INPUT
        feature_alphas = np.full(self._n_features, np.inf)
        input_alphas = precision * len(self.input_columns) * prior_precision_factors
        np.minimum.at(feature_alphas, self._feature_indices, input_alphas)
        inner_alphas = precision * np.array(self.hidden_sizes[:-1])
        output_alphas = self.hidden_sizes[-1] * self.head.initial_precisions
        alphas = np.r_[feature_alphas, inner_alphas, np.ones(depth), output_alphas]
        if self.skip_groups is not None:
            alphas = np.r_[alphas, self._compute_skip_alphas(self.skip_groups, skip_weights)]

        def repeat_by_group(
            features: float, inner: float, biases: float, outputs: float, skip: float
        ) -> Array:
            group_counts = self._n_features, depth - 1, depth, len(output_alphas)
            n_skip_groups = len(alphas) - sum(group_counts)
            return np.repeat(
                [features, inner, biases, outputs, skip], (*group_counts, n_skip_groups)
            )

        count = max(defaults.PSEUDO_COUNT_PER_UNIT * self.hidden_sizes[0], 1)
        square = defaults.PSEUDO_SQUARE
        pseudo_squares = repeat_by_group(
            features=defaults.FEATURE_PSEUDO_SQUARE,
            inner=square,
            biases=square,
            outputs=square,
            skip=defaults.FEATURE_PSEUDO_SQUARE,
        )
        min_alpha_ratios = repeat_by_group(
            features=defaults.MIN_ALPHA_RATIO,
            inner=defaults.MIN_LATER_LAYER_ALPHA_RATIO,
            biases=defaults.MIN_ALPHA_RATIO,
            outputs=defaults.MIN_LATER_LAYER_ALPHA_RATIO,
            skip=defaults.MIN_ALPHA_RATIO,
        )
        return Prior(
            self._group_indices,
            alphas if alpha is None else np.full(len(alphas), alpha),
            bias_precision=defaults.OUTPUT_BIAS_PRECISION,
            pseudo_count=repeat_by_group(features=count, inner=count, biases=1, outputs=1, skip=0),
            pseudo_square=pseudo_squares / max(weight_sum, defaults.MIN_PSEUDO_SQUARE_ROWS),
            min_alpha=min_alpha_ratios * alphas,
            max_growth=defaults.MAX_ALPHA_GROWTH,
        )

    def transfer_prior(self, source: Architecture, prior: Prior, weight_sum: float) -> Prior:
        """Return the `prior` of `source`, which differs from this architecture in its kernels."""
        result = self.make_prior(weight_sum)
        alphas = defaults.SPLIT_PRECISION_FACTOR * result.alphas
        min_alphas = np.array(result.min_alpha)
        for index, name in enumerate(self.group_names):
            if name in source.group_names:
                old_index = source.group_names.index(name)
                alphas[index] = prior.alphas[old_index]
                min_alphas[index] = np.asarray(prior.min_alpha)[old_index]
        return replace(result, alphas=alphas, min_alpha=min_alphas)

    def _compute_skip_alphas(self, groups: Indices, weights: Array | None) -> Array:
        n_groups = len(SKIP_GROUP_NAMES)
        variances = np.full(
            n_groups, defaults.MIN_SKIP_VARIANCE * self.head.n_kernels / len(groups)
        )
        if weights is not None:
            sizes = np.maximum(np.bincount(groups, minlength=n_groups), 1)
            variances += np.bincount(groups, (weights**2).mean(axis=0), n_groups) / sizes
        return 1 / variances

    def initialize_weights(
        self,
        rng: np.random.Generator,
        mean_spread: float = 1.0,
        prior_precision_factors: Array | float = 1.0,
        spreads: Array | float = 1.0,
    ) -> Array:
        """Draw weights that suit `make_prior`. The two spreads go to `Head.initialize_biases`."""
        weights, n_inputs = rng.standard_normal(self.n_weights), max(len(self.input_columns), 1)
        first_layer, *inner_layers, output_layer = self.split_by_layer(weights)
        first_layer *= 1 + defaults.FIRST_LAYER_SHARPNESS / n_inputs
        input_precisions = n_inputs * prior_precision_factors
        first_layer[:, :-1] *= defaults.FIRST_LAYER_GAIN / np.sqrt(input_precisions)
        for matrix in inner_layers:
            matrix /= np.sqrt(matrix.shape[1])
        output_layer *= defaults.OUTPUT_LAYER_GAIN / np.sqrt(output_layer.shape[1])
        output_layer[:, -1] = self.head.initialize_biases(rng, mean_spread, spreads)
        if self.has_skip:
            self.split_by_block(weights)[-1][:] = 0
        return weights
