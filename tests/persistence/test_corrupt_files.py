"""Loading a corrupt file raises an error that names the cause."""

import io
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from mdnreg import DiffusionKDE, load
from mdnreg._persistence import archive
from tests.persistence.cases import (
    FIXTURE_DIRECTORY,
    FIXTURE_PATHS,
    make_fit_arguments,
    make_table,
    save_to_bytes,
)


@cache
def read_fixture(name):
    """Return the content of the newest fixture called `name`, in the current format."""
    return save_to_bytes(load([path for path in FIXTURE_PATHS if path.stem == name][-1]))


def assert_load_rejects(content, message):
    """Assert that `load` raises `message`, with peak memory proportional to the file's size."""
    load(io.BytesIO(read_fixture("mdn")))  # Exclude imports from the measurement.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(io.BytesIO(content))
        assert tracemalloc.get_traced_memory()[1] < 50 * len(content) + 2**20
    finally:
        tracemalloc.stop()


def test_every_truncation_and_byte_change_is_detected():
    content = read_fixture("copula")
    for offset, byte in enumerate(content):
        for corrupt in (
            content[:offset],
            content[:offset] + bytes([byte ^ 1 << offset % 8]) + content[offset + 1 :],
        ):
            with pytest.raises(ValueError, match=r"truncated or altered|not an mdnreg|empty"):
                load(io.BytesIO(corrupt))
    assert_load_rejects(content + b"\n", "altered")


def make_zip(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return buffer.getvalue()


def replace_members(changes):
    return archive._read_members(read_fixture("copula")) | changes


def replace_manifest_fields(**changes):
    tree = json.loads(replace_members({})["model.json"]) | changes
    return replace_members({"model.json": json.dumps(tree).encode()})


def replace_first_array(array=None, **header):
    if header:
        np.lib.format.write_array_header_1_0(
            buffer := io.BytesIO(), {"fortran_order": False} | header
        )
    else:
        np.save(buffer := io.BytesIO(), array)
    return archive.zip_with_digest(replace_members({"0.npy": buffer.getvalue()}))


def make_overlapping_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("model.json", bytes(100_000))
        file.filelist *= 1000
    return buffer.getvalue()


def make_zip_with_shared_offset():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("model.json", b"{}")
        file.writestr("0.npy", b"")
        file.filelist[1].header_offset = 0
    return buffer.getvalue()


INVALID_CONTAINERS = {
    "pickle": (lambda: pickle.dumps({}), "not an mdnreg model file"),
    "other_zip": (lambda: make_zip({"a.txt": b""}), "not an mdnreg model file"),
    "other_json": (lambda: make_zip({"model.json": b"[]"}), "not an mdnreg model file"),
    "newer": (
        lambda: make_zip(replace_manifest_fields(version=archive.VERSION + 1, written_by="9.1")),
        r"9\.1.*newer.*Upgrade",
    ),
    "no_version": (
        lambda: archive.zip_with_digest(replace_manifest_fields(version=True)),
        "format version",
    ),
    "missing_digest": (lambda: make_zip(replace_members({})), "checksum"),
    "compressed": (
        lambda: make_zip(replace_members({"0.npy": bytes(10**7)}), zipfile.ZIP_DEFLATED),
        "compressed",
    ),
    "overlapping": (make_overlapping_zip, "more bytes than it has"),
    "shared_offset": (make_zip_with_shared_offset, "same offset"),
    "unreferenced_member": (
        lambda: archive.zip_with_digest(replace_members({"x": b""})),
        "not referenced",
    ),
    "used_twice": (
        lambda: archive.zip_with_digest(replace_manifest_fields(again={"npy": "0.npy"})),
        "used twice",
    ),
    "deep": (lambda: make_zip({"model.json": b'["]\\"",' * 10**5}), "nested"),
    "not_json": (lambda: make_zip({"model.json": b"\xff"}), "not valid JSON"),
    "long_integer": (lambda: make_zip({"model.json": b"9" * 10**5}), "not valid JSON"),
    "pickled_array": (
        lambda: replace_first_array(np.array([print])),
        "not a numeric or string array",
    ),
    "wrong_shape": (
        lambda: replace_first_array(descr="<f8", shape=(10**9,)),
        "does not match its declared shape",
    ),
    "empty_with_large_dimension": (
        lambda: replace_first_array(descr="<f8", shape=(10**9, 0)),
        "does not match its declared shape",
    ),
    "not_text": (lambda: replace_first_array(np.array([2**31], "u4").view("U1")), "not valid text"),
}


@pytest.mark.parametrize("case", INVALID_CONTAINERS)
def test_invalid_container_is_rejected(case):
    make_content, message = INVALID_CONTAINERS[case]
    assert_load_rejects(make_content(), message)


def replace_model_field(content, field_path, change):
    """Return a file's `content` with a field set to `change`, or to `change(old value)`."""
    tree, version = archive.unpack_tree(content)
    *parent_keys, last_key = [
        int(key) if key.lstrip("-").isdigit() else key for key in field_path.split(".")
    ]
    parent = tree["model"]
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = change(parent[last_key]) if callable(change) else change
    return archive.pack_tree(tree, version)


def encode_modified_generator(bit_generator_type, modify_state):
    state = bit_generator_type(0).state
    modify_state(state)

    def encode_state(value):
        if isinstance(value, dict):
            return {"dict": [[key, encode_state(item)] for key, item in value.items()]}
        return {"array": value} if isinstance(value, np.ndarray) else value

    return {"bit_generator": [encode_state(state), None]}


def add_many_kernels(network, n_kernels=3000):
    variances = {key: np.ones((1, n_kernels)) for key in network if key.endswith("variances")}
    layers = [{"weights": np.zeros(shape)} for shape in ((1, 2), (3 * n_kernels - 1, 2))]
    return network | variances | {"layers": layers, "leverage_root": np.eye(2)}


def make_scipy_margin(name, *shapes):
    return {"kind": "scipy", "name": name, "parameters": np.r_[shapes, 0.0, 1.0]}


NETWORK_PATH, SEED_PATH = "network.networks.0", "parameters.random_state"
INVALID_FIELDS = [
    ("mdn", "n_features", 2**31 - 1, "expects_missing must have shape"),
    ("mdn", "n_features", 10**400, "n_features must lie between"),
    ("mdn", "feature_names", ["x"], "one string for each of 4 columns"),
    ("mdn", "inputs.columns", lambda array: array + 2, "columns must lie between 0 and 3"),
    ("mdn", "inputs.columns", lambda array: array - 1, "columns must lie between 0 and 3"),
    ("mdn", "inputs.columns", lambda array: array * 1.0, "columns must have dtype int64"),
    ("mdn", "inputs.gains", lambda array: array[1:], "gains must have shape"),
    ("mdn", "inputs.scales", lambda array: array * 0, "scales must be positive"),
    ("mdn", "targets.columns", lambda targets: [], "columns must list"),
    (
        "mdn",
        "targets.columns.0",
        lambda target: target | {"point_masses": np.zeros(9), "point_mass_scales": np.ones(9)},
        "more kernels than the targets' 9 point masses",
    ),
    ("mdn", "targets.background_weights", np.full(6, 0.1), "at most 5"),
    ("mdn", "targets.background_widths", np.ones(5), "background_widths must have shape"),
    ("mdn", "targets.background_widths", np.zeros_like, "background_widths must lie between"),
    ("mdn", "targets.columns.0.point_mass_scales", np.ones(2), "point_mass_scales must have shape"),
    ("mdn", "targets.columns.0.point_mass_scales", np.zeros_like, "point_mass_scales must lie"),
    ("mdn", "targets.columns.0.is_coarse", 0, "is_coarse must be of type bool"),
    ("mdn_trend", "trend.columns", lambda array: array + 2, "columns must lie between 0 and 1"),
    ("mdn_trend", "trend.columns", lambda array: array + 1, "features that may contain NaN"),
    *(
        ("mdn_rounded", "table", {"features": features, "column_labels": labels}, message)
        for features, labels, message in [
            ([{"kind": "number"}] * 2, [], "features must have n_features=1 entries"),
            ([{"kind": "number"}], [None], "column_labels must be empty, or list 1"),
            ([{"kind": "text"}], [], "kind must be one of"),
            ([{"kind": "number", "levels": ["a"]}], [], "levels is not a field"),
            ([{"kind": "category", "levels": []}], [], "levels must list"),
            ([{"kind": "category", "levels": [1, 1.0]}], [], "levels must list"),
            ([{"kind": "category", "levels": ["a", None]}], [], "levels must list"),
            ([{"kind": "category", "levels": [["a"]]}], [], "levels must list"),
            ([{"kind": "datetime", "time_zone": "Europe"}], [], "time_zone must be null"),
            ([{"kind": "datetime", "time_zone": "+25:00"}], [], "time_zone must be null"),
        ]
    ),
    ("mdn_trend", "trend.centers", np.zeros(2), "centers must have shape"),
    ("mdn_trend", "trend.coefficients", np.ones((1, 1)), "coefficients must have shape"),
    ("mdn_trend", "trend.coefficients", np.ones_like, "coefficients must be 0 for target 1"),
    ("mdn_embeddings", "domain.columns", lambda array: array + 99, "columns must lie between"),
    ("mdn_embeddings", "domain.directions", np.zeros(720), "at most 8 directions"),
    ("mdn_embeddings", "domain.limits", lambda array: array[:, ::-1].copy(), "limits must ascend"),
    ("mdn_embeddings", "domain.units", np.zeros_like, "units must be positive"),
    ("mdn_embeddings", "domain.slopes", lambda array: array[1:], "slopes must have shape"),
    ("gmcm_mixed_columns", "domain.lows", lambda array: array + 1e9, "lows must be below highs"),
    ("mdn", "extrapolation", "linear", "extrapolation must be one of quartic_odds"),
    ("mdn_coupled", "targets.columns.0.is_coarse", True, "the outputs that the kernels need"),
    ("mdn_coupled", "targets.columns.1.transform", {}, "transform must be null, since period"),
    ("mdn", "network.network_weights", np.ones(1), "network_weights must have shape"),
    (
        "mdn",
        f"{NETWORK_PATH}.layers.0.weights",
        lambda array: array * np.nan,
        r"networks\[0\].layers\[0\].weights",
    ),
    ("mdn", f"{NETWORK_PATH}.layers.0.weights", lambda array: array * 0 + 1e30, "overflow"),
    (
        "mdn",
        f"{NETWORK_PATH}.layers.1.weights",
        lambda array: array[1:],
        "the outputs that the kernels need",
    ),
    ("mdn", f"{NETWORK_PATH}.layers", lambda layers: layers * 5, "at most 8"),
    ("mdn", f"{NETWORK_PATH}.leverage_root", np.eye(3), "leverage_root must have shape"),
    ("mdn", f"{NETWORK_PATH}.split_nodes", np.zeros((0, 4)), "nodes must have shape"),
    *(
        ("mdn_embeddings", f"{NETWORK_PATH}.{field_path}", change, message)
        for field_path, change, message in [
            ("embeddings.coordinates", lambda array: array + 9, "coordinates must lie between"),
            ("embeddings.coordinates", lambda array: array - 9, "coordinates must lie between"),
            ("embeddings.sizes", lambda array: array + 2**20, "vectors must have shape"),
            ("embeddings.sizes", np.zeros_like, "n_intervals must lie between 1 and the sizes"),
            ("embeddings.n_intervals", lambda array: array + 1, "between 1 and the sizes"),
            ("embeddings.n_intervals", np.zeros_like, "between 1 and the sizes"),
            ("embeddings.is_stepwise", lambda array: array[1:], "is_stepwise must have shape"),
            ("embeddings.vectors", lambda array: array[:, 1:], "an entry for each unit"),
            ("embeddings.vectors", lambda array: array * np.nan, "vectors must"),
            ("embeddings.vectors", lambda array: array * 0 + 1e30, "overflow"),
            ("embeddings.relative_variances", lambda array: array - 9, "relative_variances must"),
            ("skip.weights", lambda array: array[:, 1:], "a bounded column for each input"),
            ("skip_variance", -1.0, "skip_variance must lie between"),
        ]
    ),
    *(
        ("mdn_embeddings", f"network.coordinates.{key}", change, f"{key} must {message}")
        for key, change, message in [
            ("columns", lambda array: array + 3, "lie between 0 and 2"),
            ("lows", lambda array: array - 1, "be 0"),
            ("highs", lambda array: array + 1, "be 1"),
            ("means", lambda array: array + 1, "be 0"),
            ("gains", lambda array: array + 1, "be 1"),
            ("table_knots", np.zeros_like, "ascend"),
        ]
    ),
    ("mdn_linear_member", "network.networks.-1.leverage_root", np.eye(3), "root must have shape"),
    ("mdn_rounded", NETWORK_PATH, add_many_kernels, "must have fewer kernels"),
    ("mdn_coupled", "network.covariance", "diag", "the outputs that the kernels need"),
    ("mdn", "network.extra", 1, "network.extra is not a field"),
    ("mdn", "parameters.__class__", 1, "parameters.__class__ is not a field"),
    ("mdn", "reported.history_", 1, "history_ must be of type dict"),
    ("mdn", "parameters.period", {"range": [0, 10**15]}, "at most 100 items"),
    ("mdn", "parameters.period", {"eval": "1"}, "'eval' is not a type"),
    ("mdn", SEED_PATH, {"seed_sequence": [1, [], 10**9, 0]}, "at most 256 words"),
    (
        "mdn",
        SEED_PATH,
        encode_modified_generator(np.random.MT19937, lambda state: state["state"].update(pos=625)),
        "pos",
    ),
    (
        "mdn",
        SEED_PATH,
        encode_modified_generator(np.random.Philox, lambda state: state.update(buffer_pos=-1)),
        "pos",
    ),
    (
        "mdn",
        SEED_PATH,
        encode_modified_generator(
            np.random.PCG64, lambda state: state.update(bit_generator="seed")
        ),
        "'seed'",
    ),
    ("fixed_kernel", "network.weights", lambda array: array[:, 1:], "weights must have shape"),
    ("fixed_kernel", "network.metric", lambda array: array[1:], "centers must have shape"),
    (
        "fixed_kernel_two_targets",
        "network.axes",
        lambda axes: axes[:1],
        "one entry for each of 2 targets",
    ),
    ("gmcm", "margins", lambda margins: margins[1:], "margins must match"),
    ("gmcm", "margins.2.name", "describe", "not a continuous distribution"),
    ("gmcm", "margins.2.parameters", np.zeros(2), "must be valid for norm"),
    ("gmcm", "parameters.marginals", {"scipy_family": "test"}, "not a continuous distribution"),
    ("gmcm", "margins.3", make_scipy_margin("irwinhall", 1e9), "between 1 and 1000"),
    ("gmcm", "margins.3", make_scipy_margin("nct", 1e-30, 1), "between 1e-06 and inf"),
    ("kde", "margin.knots", np.zeros(1), "two or more values"),
    ("kde", "margin.latent_values", np.flip, "ascending"),
    ("kde", "margin.derivatives", lambda array: array[1:], "derivatives must have shape"),
    ("kde", "margin.knots", lambda array: np.r_[array[0], array[:-1]], "knots must be distinct"),
    ("kde", "margin.latent_values", lambda array: array + 100, "between -39 and 39"),
    ("kde", "margin.tails", "cubic", "tails must be one of"),
    ("copula", "covariances", np.negative, "not positive definite"),
    ("copula", "weights", lambda array: array / 2, "sum to 1"),
]


@pytest.mark.parametrize(("name", "field_path", "change", "message"), INVALID_FIELDS)
def test_invalid_field_with_valid_checksum_is_rejected(name, field_path, change, message):
    assert_load_rejects(replace_model_field(read_fixture(name), field_path, change), message)


def remove_jump(table):
    is_kept = np.r_[True, np.diff(table["knots"]) > 0]
    return table | {key: table[key][is_kept] for key in ("knots", "latent_values", "derivatives")}


# The index of a target of "mdn_mixed_targets", and a field of its transform. Target 0 is a count.
# Target 1 has the bounds (0, 1), and the point masses 0, 0.5 and 1.
INVALID_TRANSFORM_FIELDS = [
    (0, "schema.resolution", 0.0, "resolution must lie between"),
    (0, "schema.resolution", 5e-324, "resolution must lie between"),
    (0, "schema.low", -0.5, r"low must be offset=0.0 plus a multiple of resolution=1.0; got -0.5"),
    (0, "schema.point_masses", np.array([0.5]), "point_masses must be offset=0.0 plus a multiple"),
    (0, "schema.offset", None, "offset must be of type"),
    (0, "schema.period", 7.0, "period must be null"),
    (1, "schema.resolution", -1.0, "resolution must lie between"),
    (1, "schema.low", 1.0, "low must be below high"),
    (1, "schema.high", 0.75, "point_masses must lie between 0.0 and 0.75; got 1.0"),
    (1, "schema.is_discrete", "no", "is_discrete must be of type bool"),
    (1, "schema.discrete_is_given", True, "discrete_is_given must be false"),
    (1, "schema.point_masses", np.flip, "strictly ascending"),
    (1, "schema.point_masses", np.array([0, 0.5, 0.987654]), "be knots of the table; got 0.987654"),
    (1, "schema.point_masses", np.array([0.0, 1]), "repeat only at a point mass"),
    (1, "table", remove_jump, "be repeated knots, unless on a bound; got 0.5"),
    (1, "table.low", 0.25, "table must have bounds that contain the schema's"),
    (1, "table.knots", lambda array: np.r_[[array[0]] * 3, array[3:]], "occur at most twice"),
    (1, "table.latent_values", np.zeros_like, "latent_values must be distinct"),
    (1, "table.derivatives", np.negative, "derivatives must be positive"),
]


@pytest.mark.parametrize(("index", "field_path", "change", "message"), INVALID_TRANSFORM_FIELDS)
def test_invalid_transform_is_rejected(index, field_path, change, message):
    field_path = f"targets.columns.{index}.transform.{field_path}"
    content = replace_model_field(read_fixture("mdn_mixed_targets"), field_path, change)
    assert_load_rejects(content, rf"columns\[{index}\].transform.*{message}")


INVALID_FORMAT_1_FIELDS = [
    ("mdn", "targets", None, "model.targets must be of type dict"),
    ("mdn", "targets.each", [1], "each must list"),
    ("mdn", "targets.each.0.step", "1", r"each\[0\].step must be of type"),
    ("mdn", "targets.each.0.knots", np.empty(0), "knots must have shape"),
    ("mdn", "targets.background_weights", np.full(5, 0.1), "background_widths must have shape"),
    ("mdn", "network.members.0", {}, r"members\[0\].nodes must be present"),
    ("mdn", "targets.each.0.transform", None, "transform must be absent"),
    ("mdn", "parameters.bounds", "auto", "bounds must be absent"),
    ("kde", "margin.tails", "linear", "tails must be absent"),
]


@pytest.mark.parametrize(("name", "field_path", "change", "message"), INVALID_FORMAT_1_FIELDS)
def test_invalid_field_is_rejected_during_migration(name, field_path, change, message):
    content = (FIXTURE_DIRECTORY / "format-1" / f"{name}.mdnreg").read_bytes()
    assert_load_rejects(replace_model_field(content, field_path, change), message)


def test_absent_parameter_keeps_its_default():
    content = replace_model_field(read_fixture("kde_bounded"), "parameters", {"adaptive": True})
    assert load(io.BytesIO(content)).bounds == DiffusionKDE().bounds


def test_random_corruption_causes_no_crash():
    # A subprocess is used, so that a crash or a timeout is reported with its seed.
    command = [sys.executable, "-m", "tests.persistence.fuzz", "0", "1000"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-20:] + process.stderr
    assert "loaded" in process.stdout
    assert "rejected" in process.stdout


@pytest.mark.parametrize("knot_scale", [5e-324, 1e300])
@pytest.mark.parametrize("value_scale", [-1e9, 1e9])
def test_any_coordinate_table_stays_within_the_embeddings(knot_scale, value_scale):
    """Subnormal knots make the interpolation divide 0 by 0, and the core indexes by its result."""
    content = read_fixture("mdn_embeddings")
    for key, scale in ("table_knots", knot_scale), ("table_values", value_scale):
        content = replace_model_field(
            content, f"network.coordinates.{key}", lambda old, s=scale: s * np.arange(len(old))
        )
    X, y = make_fit_arguments("mdn_embeddings", make_table())
    assert np.isfinite(load(io.BytesIO(content)).log_density(X, y)).all()


def generate_altered_values(node):
    """Yield copies of a stored value, each with another length, type or magnitude in one part."""
    if isinstance(node, dict):
        for tag, payload in node.items():
            yield from ({tag: altered} for altered in generate_altered_values(payload))
    elif isinstance(node, list):
        yield from ([], node * 2)
        for item in node[:1]:
            yield from ([altered, *node[1:]] for altered in generate_altered_values(item))
    elif isinstance(node, np.ndarray):
        yield from (np.tile(node, 2), node[None], node.astype(str))
    else:
        yield from (None, -1, 10**400, "text", [1] * 7)


@pytest.mark.parametrize("name", ["mdn_coupled", "fixed_kernel_two_targets", "gmcm_plain", "kde"])
def test_altered_attribute_is_named_or_harmless(name):
    tree, version = archive.unpack_tree(read_fixture(name))
    fields = tree["model"]["reported"]
    for key, value in dict(fields).items():
        for altered in generate_altered_values(value):
            tree["model"]["reported"] = fields | {key: altered}
            try:
                model = load(io.BytesIO(archive.pack_tree(tree, version)))
            except ValueError as error:
                message = str(error)
            else:
                model.summary()
                continue
            assert f"model.reported.{key} must" in message


def test_summary_accepts_any_saved_marginals():
    assert "Margins" in load(io.BytesIO(read_fixture("gmcm_ranks"))).summary()


@pytest.mark.parametrize(
    ("name", "field_path", "change"),
    [
        ("mdn", "reported.n_networks_", 7),
        ("mdn", "reported.covariance_", "other"),
        ("mdn", "reported.history_", {"dict": []}),
        ("fixed_kernel", "reported.n_centers_", 1000),
        ("fixed_kernel", "network.width", 1e308),
        ("gmcm_plain", "reported.n_parameters_", -1.0),
        ("kde", "reported.effective_sample_size_", 0.0),
        ("kde_point_masses", "margin.table.derivatives", lambda array: np.full_like(array, 1e308)),
        ("fixed_kernel_counts", "targets.columns.0.transform.table.scale", 1.7e308),
    ],
)
def test_inconsistent_field_is_named(name, field_path, change):
    content = replace_model_field(read_fixture(name), field_path, change)
    assert_load_rejects(content, f"{field_path.rpartition('.')[2]} must")


@pytest.mark.parametrize(
    "header",
    [
        "{'shape': (2, 3), 'fortran_order': False, 'descr': '<f8'}",
        '{"fortran_order":False,"descr":"<f8","shape":(2,3,),}',
        "{'descr': '<f8', 'fortran_order': True, 'shape': (2, 3), }",
    ],
)
def test_npy_header_is_read_as_numpy_reads_it(header):
    text = f"{header}\n".encode()
    content = archive.NPY_PREFIX + len(text).to_bytes(2, "little") + text + np.arange(6.0).tobytes()
    np.testing.assert_array_equal(
        archive._parse_array("0.npy", content), np.load(io.BytesIO(content))
    )


def test_written_bytes_are_the_same_on_windows(monkeypatch):
    members = replace_members({})
    expected = archive.zip_with_digest(members)
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        actual = archive.zip_with_digest(members)
    assert actual == expected
