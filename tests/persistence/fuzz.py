"""Mutate the fixtures at random, load them, and predict with every model that loads.

For a long run, pass a range of seeds: ``python -m tests.persistence.fuzz 0 100000``.
"""

import copy
import faulthandler
import io
import sys
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np

from mdnreg import load
from mdnreg._persistence import archive
from tests.persistence.cases import FIXTURE_DIRECTORY, make_queries, make_table

EXTREME_NUMBERS = [
    *(0.0, -1.0, 1.0, 0.5, 5e-324, 1e-300, 1e-99, 1e-29, 1e-9),
    *(999.0, 1e9, 9e29, 1e99, 1.7e308),
]
REPLACEMENT_VALUES = [
    *(None, True, -1, 0, 1, 2, 625, 2**31 - 1, 2**64, 10**400, "", "full", "ranks", "beta", "os"),
    *(False, "linear", "power_law"),
    *([], {}, [[]], [{}], {"tuple": 1}, {"float": "nan"}, {"range": [0, 10**15]}, np.zeros(0)),
]
DTYPES = ["f4", "f8", "i8", "u8", "?", "U3"]
QUERY_ROWS = make_table().sample(1500, replace=True, random_state=0, ignore_index=True)
QUERY_ROWS.loc[0], QUERY_ROWS.loc[1] = 1e300, -1e3
# This is much longer than any seed takes, even on a loaded machine.
TIMEOUT_SECONDS = 120


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        # A zip's central directory is at its end, and a member's header is at its start.
        offsets = [rng.integers(len(content) + 1), -rng.integers(400), rng.integers(128)]
        offset = choose_item(rng, offsets)
        replacements = [b"", b"\xff" * 4, bytes(4), b"9" * 12, rng.bytes(1), rng.bytes(1)]
        replacement = choose_item(rng, replacements)
        n_replaced = choose_item(rng, [len(replacement), len(replacement), 1])
        content[offset : offset + n_replaced or None] = replacement
    return bytes(content)


def mutate_container(content, rng):
    """Mutate bytes and recompute the digest, so that the checks after the checksum are reached."""
    content = mutate_bytes(content, rng)
    return content[: -archive.DIGEST_SIZE] + archive._compute_digest(content)


def mutate_member(content, rng):
    members = archive._read_members(content)
    name = choose_item(rng, [archive.MANIFEST_NAME, choose_item(rng, list(members))])
    return archive.zip_with_digest(members | {name: mutate_bytes(members[name], rng)})


def iterate_entries(node):
    """Yield the (container, key) pair of every descendant of `node`."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from iterate_entries(node[key])


def mutate_structure(content, rng):
    tree, version = archive.unpack_tree(content)
    for _ in range(rng.integers(1, 3)):
        entries = list(iterate_entries(tree))
        parent, key = choose_item(rng, entries)
        other_parent, other_key = choose_item(rng, entries)
        value, operation = parent[key], rng.integers(5)
        if operation == 0:
            del parent[key]
        elif operation == 1:
            parent[key] = copy.deepcopy(other_parent[other_key])
        elif isinstance(value, np.ndarray) and value.ndim and value.size:
            parent[key] = mutate_shape_or_dtype(value, rng)
        elif isinstance(value, list) and operation == 2:
            parent[key] = value + copy.deepcopy(value[:1])
        else:
            parent[key] = copy.deepcopy(choose_item(rng, REPLACEMENT_VALUES))
    return archive.pack_tree(tree, version)


def mutate_shape_or_dtype(array, rng):
    axis = rng.integers(array.ndim)
    length = array.shape[axis]
    new_length = choose_item(rng, [0, 1, length - 1, length + 1, 2 * length])
    resized = array.take(np.arange(new_length), axis, mode="wrap")
    converted = np.ones(array.shape, choose_item(rng, DTYPES))
    candidates = [resized, resized, resized, converted, array.T, array[None], array[0, ...]]
    return choose_item(rng, candidates)


def mutate_numbers(content, rng):
    """Mutate values but not shapes, so that many files load and their values reach the core."""
    tree, version = archive.unpack_tree(content)
    state = {k: v for k, v in tree["model"].items() if k not in ("parameters", "reported")}
    numeric_entries = [
        (parent, key)
        for parent, key in iterate_entries(state)
        if type(parent[key]) in (bool, float, np.ndarray)
    ]
    for _ in range(rng.integers(1, 5)):
        parent, key = choose_item(rng, numeric_entries)
        if isinstance(parent[key], bool):
            parent[key] = not parent[key]
            continue
        values = np.array(parent[key])
        number = choose_item(rng, EXTREME_NUMBERS) * choose_item(rng, [1, 1, -1])
        if values.ndim and rng.random() < 0.1:
            number = choose_item(rng, [np.nan, np.inf])
        mask = rng.random(values.shape) < choose_item(rng, [1.0, 1.5 / max(values.size, 1)])
        replacement = choose_item(rng, [number, values * number])
        mutated = np.where(mask, replacement, values).astype(values.dtype)
        parent[key] = mutated if values.ndim else float(np.nan_to_num(mutated))
    tree["model"] |= state
    return archive.pack_tree(tree, version)


MUTATIONS = [mutate_container, mutate_member, mutate_structure, mutate_numbers, mutate_numbers]


def make_corrupt_file(seed):
    """Return the name of a random fixture, and its mutated content."""
    rng = np.random.default_rng(seed)
    # Each format is equally likely, however many fixtures it has.
    directory = choose_item(rng, sorted(FIXTURE_DIRECTORY.glob("format-*")))
    path, mutate = choose_item(rng, sorted(directory.glob("*.mdnreg"))), choose_item(rng, MUTATIONS)
    with np.errstate(all="ignore"):
        return path.stem, mutate(path.read_bytes(), rng)


def run_seed(seed):
    """Load one corrupt file, and return "loaded" or "rejected".

    `load` may raise only ValueError. Extreme values or parameters may make a prediction raise.
    """
    name, content = make_corrupt_file(seed)
    try:
        model = load(io.BytesIO(content))
    except ValueError:
        return "rejected"
    with warnings.catch_warnings(action="ignore"):
        continuous, discontinuous = make_queries(name, model, QUERY_ROWS[:12])
        # The core has separate code paths for large batches.
        large_batch = make_queries(name, model, QUERY_ROWS)[0] if seed % 8 == 0 else {}
        for query in *continuous.values(), *discontinuous, *large_batch.values():
            with suppress(ValueError, TypeError, OverflowError):
                query()
        # `summary` also reads the parameters, which `load` does not validate.
        with suppress(AttributeError, TypeError, ValueError):
            model.summary()
    return "loaded"


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("error")
    outcome_counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        # After a crash or a timeout, the last output identifies the seed.
        print(seed, end="\r", flush=True)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        outcome_counts[run_seed(seed)] += 1
    print(dict(outcome_counts))
