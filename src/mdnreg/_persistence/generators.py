"""Serialization of the NumPy random number generators that `random_state` may be."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import (
    MT19937,
    PCG64,
    PCG64DXSM,
    SFC64,
    BitGenerator,
    Generator,
    Philox,
    RandomState,
    SeedSequence,
)

BIT_GENERATORS = {cls.__name__: cls for cls in (MT19937, PCG64, PCG64DXSM, Philox, SFC64)}
# SeedSequence allocates `pool_size` words, which the size of the file does not bound.
MAX_POOL_SIZE = 256
# The number of words in the state of MT19937, and in the output buffer of Philox.
MT19937_STATE_SIZE = 624
PHILOX_BUFFER_SIZE = 4


def get_tag_and_payload(value: Any) -> tuple[str, list[Any]] | None:
    """Return the type tag and the state of `value`, or None if it is not a supported generator."""
    if type(value) is SeedSequence:
        counts = [value.pool_size, value.n_children_spawned]
        return "seed_sequence", [value.entropy, value.spawn_key, *counts]
    if type(value) in BIT_GENERATORS.values():
        return "bit_generator", [value.state, value.seed_seq]
    if type(value) is Generator:
        return "generator", [value.bit_generator]
    if type(value) is RandomState:
        return "random_state", [value.get_state(legacy=False)]
    return None


def _decode_seed_sequence(
    entropy: Any, spawn_key: Any, pool_size: Any, n_children_spawned: Any
) -> SeedSequence:
    # NumPy would replace None with entropy from the operating system.
    for name, value in ("entropy", entropy), ("spawn_key", spawn_key):
        items = value if isinstance(value, list | tuple | np.ndarray) else [value]
        if not all(isinstance(item, int | np.integer) for item in items):
            raise TypeError(f"{name} must consist of integers; got {value!r:.60}")
    if type(pool_size) is not int or pool_size > MAX_POOL_SIZE:
        raise ValueError(f"pool_size must be at most {MAX_POOL_SIZE} words; got {pool_size!r:.60}")
    return SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=n_children_spawned
    )


def _decode_bit_generator(state: Any, seed_sequence: Any = None) -> BitGenerator:
    if type(state) is not dict or not isinstance(seed_sequence, SeedSequence | None):
        raise TypeError("the payload of 'bit_generator' must be a state dict and a seed sequence")
    bit_generator: Any = BIT_GENERATORS[state["bit_generator"]](seed_sequence or 0)
    bit_generator.state = state
    state = bit_generator.state
    # NumPy indexes its buffers with these positions without a bounds check.
    for name, position, max_position in [
        ("pos", state["state"].get("pos", 0), MT19937_STATE_SIZE),
        ("buffer_pos", state.get("buffer_pos", 0), PHILOX_BUFFER_SIZE),
    ]:
        if not 0 <= position <= max_position:
            raise ValueError(f"{name} must lie between 0 and {max_position}; got {position}")
    return bit_generator


def _decode_generator(bit_generator: Any) -> Generator:
    if not isinstance(bit_generator, BitGenerator):
        raise TypeError(
            "the payload of 'generator' must be a bit generator, "
            f"not {type(bit_generator).__name__}"
        )
    return Generator(bit_generator)


def _decode_random_state(state: Any) -> RandomState:
    random_state = RandomState(_decode_bit_generator(state))
    random_state.set_state(state)
    return random_state


DECODERS: dict[str, Callable[[list[Any]], Any]] = {
    "seed_sequence": lambda payload: _decode_seed_sequence(*payload),
    "bit_generator": lambda payload: _decode_bit_generator(*payload),
    "generator": lambda payload: _decode_generator(*payload),
    "random_state": lambda payload: _decode_random_state(*payload),
}
