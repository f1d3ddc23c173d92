import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._mdn.fixed.basis import RadialBasis
from mdnreg._mdn.inputs import Encoding, InputDefinition, InputEncoder
from support.mpmath_oracles import evaluate_with_mpmath

# An odd length leaves a remainder at every vector width.
N_SAMPLES = 67


def encode_column(core, definitions, x):
    out, distances = np.empty((len(definitions), len(x))), np.empty(len(x))
    encoder = InputEncoder.from_definitions(definitions, np.inf)
    core("mdn").encode_inputs(x[:, None], encoder, out, distances)
    return out, distances


@pytest.mark.parametrize("n_knots", [2, 3, 8, 100])
def test_table_and_phase_match_numpy(core, n_knots):
    rng = np.random.default_rng(n_knots)
    table = np.c_[np.sort(rng.normal(size=n_knots)), rng.normal(size=(n_knots, 2))]
    x = np.r_[2 * rng.normal(size=N_SAMPLES), table[:, 0], np.nan]
    definitions = [
        InputDefinition(0, Encoding.TABLE, table=table[:2]),
        InputDefinition(0, Encoding.TABLE, location=0.25, table=table),
        InputDefinition(0, Encoding.PHASE, location=0.25, scale=0.7),
    ]
    out, _ = encode_column(core, definitions, x)
    x[-1] = 0.25
    assert_allclose(out[1], np.interp(x, *table.T[:2]), atol=1e-14)
    assert_allclose(out[2], (x - 0.25) / 0.7 % 1, atol=1e-14)


def test_encodings_match_mpmath(core):
    x = np.r_[np.linspace(-9.3, 9.3, N_SAMPLES - 2), 1e12, -1e200]
    encodings = Encoding.LINEAR, Encoding.COSINE, Encoding.SINE
    out, _ = encode_column(core, [InputDefinition(0, encoding) for encoding in encodings], x)
    compressed = evaluate_with_mpmath(
        lambda z: z if abs(z) <= 3 else mp.sign(z) * (3 + mp.log(abs(z) - 2)), x
    )
    expected = [
        compressed,
        evaluate_with_mpmath(mp.cospi, 2 * x),
        evaluate_with_mpmath(mp.sinpi, 2 * x),
    ]
    assert_allclose(out, expected, rtol=5e-16, atol=5e-16)


def test_radial_basis_matches_mpmath(core):
    rng = np.random.default_rng(0)
    inputs, centers, out = (
        rng.normal(size=(3, 4 * N_SAMPLES)),
        rng.normal(size=(2, 3)),
        np.empty((3, 4 * N_SAMPLES)),
    )
    core("mdn").evaluate_radial_basis(
        inputs, np.eye(3), RadialBasis(np.eye(3), centers, 0.9).coefficients, out
    )
    assert (out[-1] == 1).all()
    squared_distances = ((inputs.T - centers[:, None]) ** 2).sum(axis=2)
    assert_allclose(
        out[:-1],
        evaluate_with_mpmath(lambda d: mp.exp(-d / (2 * mp.mpf(0.9) ** 2)), squared_distances),
        rtol=2e-14,
    )


@pytest.mark.parametrize("n_rows", [1, 2, 5, 6, 13])
@pytest.mark.parametrize("n", [1, 3, 8, 31, 32, 77])
def test_multiply_block_matches_numpy_and_writes_only_its_output(core, n_rows, n):
    rng = np.random.default_rng(0)
    matrix, block, out = (
        rng.normal(size=(n_rows, 7)),
        rng.normal(size=(7, n)),
        np.zeros((n_rows, n + 2)),
    )
    core("mdn").multiply_block(matrix, block, out[:, 1:-1])
    assert_allclose(out, np.pad(matrix @ block, [(0, 0), (1, 1)]), atol=1e-14)
