# `layout` is a NetworkLayout, and `factors` holds LayerFactors, from `mdnreg._mdn.adaptive`.

from collections.abc import Sequence

from mdnreg._utils.types import Array, Float32Array, Indices

def run_adam_steps(
    layout: object,
    weights: Float32Array,
    inputs: Float32Array,
    observations: Float32Array,
    added_variance: Array,
    embeddings: object = None,
    *,
    weight_decay: Float32Array,
    factors: Sequence[object],
    input_step_gain: float,
    batch_starts: Indices,
    batch_size: int,
    learning_rate: float,
    rate_factors: Array,
    beta1: float,
    beta2: float,
    mean_weights: Float32Array,
) -> float: ...
