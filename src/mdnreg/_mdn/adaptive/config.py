"""The sizes and training settings of an ensemble, from the data and the hyperparameters."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.embeddings import EmbeddingCandidates
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.context import TrainingContext
from mdnreg._utils.limits import get_block_size, require_memory

# Estimates of the float64 values that training holds: the optimizer's state and copies of the
# weights, and the tiles of activations, derivatives and Kronecker factors.
VALUES_PER_WEIGHT = 24
VALUES_PER_UNIT = 1000


@dataclass(frozen=True)
class Hyperparameters:
    """The validated parameters of `MDN`. None stands for "auto"."""

    n_kernels: int | None
    hidden_sizes: tuple[int, ...] | None
    n_networks: int | None
    covariance: str | None
    regularization: str | float
    max_iter: int | None
    # In nats per row.
    tol: float | None
    validation_fraction: float

    @property
    def uses_full_batch(self) -> bool:
        """Whether training uses BFGS on all rows, rather than Adam on minibatches."""
        return self.regularization in ("early_stopping", "evidence_bfgs")

    @property
    def has_default_networks(self) -> bool:
        """Whether the number, the sizes and the regularization of the networks are all unset."""
        sizes = self.n_kernels, self.hidden_sizes, self.n_networks
        return sizes == (None, None, None) and self.regularization == "evidence"


@dataclass(frozen=True)
class NetworkConfig:
    """One network's architecture, with the arguments of its prior and its initialization."""

    architecture: Architecture
    # What screening adds to the factor on the initial prior precision of an irrelevant input.
    screening_penalty: float
    mean_spread: float


@dataclass(frozen=True)
class EnsembleConfig:
    """Networks with different kernel counts and initializations, since none suits all data."""

    # In descending order of kernel count.
    networks: list[NetworkConfig]
    embeddings: EmbeddingCandidates
    # Whether a Bayesian linear regression competes with the networks.
    has_linear_member: bool
    # Whether training may split and remove kernels.
    is_resizable: bool
    batch_size: int
    # Optimizer steps between updates of alpha.
    steps_per_round: int
    # The factor on the default tolerances of the schedule.
    tol_factor: float
    # The maximum number of rows that are encoded at once.
    max_sampled_rows: int

    @classmethod
    def from_context(
        cls, context: TrainingContext, hyperparameters: Hyperparameters
    ) -> EnsembleConfig:
        sample_size = min(len(context.dataset), context.dataset.weight_sum)
        n_inputs = len(context.inputs)
        size_rule = next(rule for rule in defaults.SIZE_RULES if sample_size < rule.max_rows)
        architectures = _choose_architectures(context, hyperparameters, size_rule, sample_size)
        embeddings = EmbeddingCandidates.from_features(
            [] if hyperparameters.uses_full_batch else context.features, sample_size
        )
        values_per_row = n_inputs + len(embeddings.coordinates) // 2 + 2 * len(context.targets) + 4
        max_rows = get_block_size(
            values_per_row, defaults.MAX_SAMPLED_VALUES, min_rows=defaults.MIN_SAMPLED_ROWS
        )
        penalty = defaults.SCREENING_STRENGTH * n_inputs / sample_size
        # Later networks have a stronger prior on irrelevant inputs, and closer initial means.
        positions = np.linspace(0, 1, len(architectures)).tolist()
        networks = [
            NetworkConfig(
                architecture,
                penalty * position**defaults.SCREENING_POSITION_EXPONENT,
                mean_spread=1 if position <= 0.5 else defaults.CONTRACTED_MEAN_SPREAD,
            )
            for architecture, position in zip(architectures, positions, strict=True)
        ]
        if hyperparameters.uses_full_batch:
            steps_per_round = defaults.FULL_BATCH_ROUND_STEPS
        else:
            steps_per_round = _choose_round_steps(
                architectures[0], sample_size, size_rule.batch_size
            )
        head = architectures[0].head
        return cls(
            networks,
            embeddings,
            has_linear_member=hyperparameters.has_default_networks
            and not (head.point_masses or head.is_circular.any() or head.has_shared_scale.any()),
            is_resizable=hyperparameters.n_kernels is None
            and hyperparameters.regularization == "evidence"
            and len(context.targets) <= defaults.MAX_RESIZED_TARGETS,
            batch_size=min(size_rule.batch_size, len(context.dataset)),
            steps_per_round=steps_per_round,
            tol_factor=defaults.JOINT_MIXTURE_TOL_FACTOR
            if _is_joint_mixture(head)
            else len(head.targets),
            max_sampled_rows=max_rows,
        )


def _is_joint_mixture(head: Head) -> bool:
    """Return whether `head` has several kernels over few enough targets to resolve their modes."""
    return head.n_kernels > 1 and 1 < len(head.targets) <= defaults.MAX_RESIZED_TARGETS


def _choose_architectures(
    context: TrainingContext,
    hyperparameters: Hyperparameters,
    size_rule: defaults.SizeRule,
    sample_size: float,
) -> list[Architecture]:
    targets, uses_full_batch = context.targets, hyperparameters.uses_full_batch
    has_circular_target = any(target.family.is_circular for target in targets.columns)
    max_kernels = hyperparameters.n_kernels or _choose_max_kernels(
        sample_size, len(context.inputs), has_circular_target
    )
    covariance = hyperparameters.covariance or (
        "full" if len(targets) <= defaults.MAX_FULL_COVARIANCE_TARGETS else "diag"
    )
    if not hyperparameters.n_kernels and covariance == "full":
        n_pairs = len(targets) * (len(targets) - 1) / 2
        affordable = sample_size / (defaults.MIN_ROWS_PER_TARGET_PAIR * n_pairs + 1)
        max_kernels = max(1, min(max_kernels, int(affordable)))
    default_sizes = size_rule.hidden_sizes if len(targets) == 1 else size_rule.joint_hidden_sizes
    hidden_sizes = default_sizes
    if hyperparameters.hidden_sizes or uses_full_batch:
        hidden_sizes = [hyperparameters.hidden_sizes or defaults.FULL_BATCH_HIDDEN_SIZES]
    n_networks = hyperparameters.n_networks or (1 if uses_full_batch else len(default_sizes))
    _require_memory(context, max_kernels, hidden_sizes[0], n_networks, covariance, uses_full_batch)

    if hyperparameters.n_kernels:
        kernel_counts = [max_kernels] * n_networks
    else:
        kernel_counts = _choose_kernel_counts(
            max_kernels, n_networks, sample_size, has_circular_target
        )
        n_clusters = max(len(target.cluster_centers) for target in targets.columns)
        kernel_counts = [count + n_clusters for count in kernel_counts]
    heads = {count: Head(targets, count, covariance, sample_size) for count in set(kernel_counts)}
    columns = context.inputs.columns
    has_skip = (
        not uses_full_batch and 0 < defaults.MIN_ROWS_PER_SKIP_INPUT * len(columns) <= sample_size
    )
    skip_groups = np.zeros_like(columns) if has_skip else None
    return [
        Architecture(columns, sizes, heads[count], skip_groups)
        for count, sizes in zip(kernel_counts, cycle(hidden_sizes))
    ]


def _choose_max_kernels(sample_size: float, n_inputs: int, has_circular_target: bool) -> int:
    """Return the kernel count of the first network.

    A circular target adds one: where its mean wraps around, one kernel must replace another.
    """
    n_kernels = round(sample_size**defaults.KERNEL_COUNT_EXPONENT * (1 + 1 / max(n_inputs, 1)))
    n_kernels = min(n_kernels, defaults.MAX_KERNELS) + has_circular_target
    return int(max(1, min(n_kernels, sample_size / defaults.MIN_ROWS_PER_KERNEL)))


def _choose_kernel_counts(
    max_kernels: int, n_networks: int, sample_size: float, has_circular_target: bool
) -> list[int]:
    """Return counts that decrease geometrically from `max_kernels`, then any counts of 1."""
    n_single_kernel = 0
    if not has_circular_target and sample_size < defaults.MAX_SINGLE_KERNEL_ROWS:
        n_single_kernel = n_networks // defaults.SINGLE_KERNEL_INTERVAL
    min_kernels = min(max_kernels, defaults.MIN_KERNELS + has_circular_target)
    counts = np.geomspace(max_kernels, min_kernels, n_networks - n_single_kernel)
    return counts.round().astype(int).tolist() + [1] * n_single_kernel


def _choose_round_steps(architecture: Architecture, sample_size: float, batch_size: int) -> int:
    """Return the number of Adam steps between updates of alpha."""
    head, n_inputs = architecture.head, len(architecture.input_columns)
    is_sparse = sample_size < defaults.MAX_SPARSE_ROWS and n_inputs >= defaults.MIN_SPARSE_INPUTS
    factor = defaults.SPARSE_ROUND_STEP_FACTOR if is_sparse else defaults.ROUND_STEP_FACTOR
    n_steps = factor * max(sample_size, defaults.MIN_ROUND_ROWS) ** defaults.ROUND_STEP_EXPONENT
    if n_inputs >= defaults.MIN_SHORT_ROUND_INPUTS and not _is_joint_mixture(head):
        epoch_steps = defaults.SHORT_ROUND_EPOCHS * sample_size / batch_size
        n_steps = min(n_steps, max(epoch_steps, defaults.SHORT_ROUND_STEPS))
    operations_per_step = architecture.n_weights * batch_size
    max_steps = max(defaults.MIN_ROUND_STEPS, defaults.MAX_ROUND_OPERATIONS // operations_per_step)
    return int(min(n_steps, max_steps))


def _require_memory(
    context: TrainingContext,
    n_kernels: int,
    hidden_sizes: tuple[int, ...],
    n_networks: int,
    covariance: str,
    uses_full_batch: bool,
) -> None:
    """Raise if training would not fit in memory. Sizes are floats, so they cannot overflow."""
    n_targets = len(context.targets)
    n_pairs = (covariance == "full") * n_targets * (n_targets - 1) / 2
    n_outputs = float(n_kernels) * (1 + 2 * n_targets + n_pairs)
    sizes = np.array([len(context.inputs), *hidden_sizes, n_outputs])
    n_weights = (sizes[:-1] + 1) @ sizes[1:]
    values_per_network = VALUES_PER_WEIGHT * n_weights + VALUES_PER_UNIT * sizes.sum()
    if uses_full_batch:
        values_per_network += n_weights**2
    kernel_basis_values = 3 * float(n_kernels) ** 2
    require_memory(
        8 * (n_networks * values_per_network + kernel_basis_values),
        f"An ensemble with n_kernels={n_kernels}, n_hidden={hidden_sizes} and "
        f"n_networks={n_networks}",
        "Lower n_kernels, n_hidden or n_networks.",
    )
