"""Model files written by earlier versions load completely in this version."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from mdnreg import load
from mdnreg._mdn.adaptive.embeddings import IS_STEPWISE
from mdnreg._persistence import MODEL_KINDS, archive, margins, values
from mdnreg._persistence.migration import MIGRATIONS, migrate_tree
from tests.persistence.cases import (
    CASE_NAMES,
    CURRENT_FIXTURE_NAMES,
    FIXTURE_DIRECTORY,
    FIXTURE_PATHS,
    assert_deep_equal,
    get_case_parameters,
    make_queries,
    save_to_bytes,
)
from tests.persistence.write_fixtures import (
    RELEASED_DIGESTS,
    compute_fixture_digest,
    write_missing_fixtures,
)

CURRENT_FORMAT_DIRECTORY = FIXTURE_DIRECTORY / f"format-{archive.VERSION}"


def format_test_id(path):
    return f"{path.parent.name}/{path.stem}"


def assert_predictions_match_stored_results(path):
    """Compare with the inputs and results stored beside the model file. No model is fitted."""
    with np.load(path.with_suffix(".npz")) as file:
        expected = dict(file)
    queries, _ = make_queries(path.stem, load(path), pd.DataFrame(expected.pop("rows")))
    assert expected
    for key, result in expected.items():
        # Layers may run in single precision. The error of 1e-7 is amplified by the sums, and where
        # a mean is divided by a small scale. A misread field causes a much larger error.
        np.testing.assert_allclose(queries[key](), result, rtol=1e-4, atol=1e-4, err_msg=key)


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=format_test_id)
def test_predictions_match_stored_results(path):
    assert_predictions_match_stored_results(path)


@pytest.mark.parametrize(
    "path", [path for path in FIXTURE_PATHS if path.stem != "copula"], ids=format_test_id
)
def test_parameters_and_reported_attributes_are_loaded(path):
    model, expected = load(path), get_case_parameters(path.stem)
    with zipfile.ZipFile(path) as file:
        stored = json.loads(file.read("model.json"))["model"]
    # The file stores the defaults of the version that wrote it, which may have changed since.
    for name, default in type(model)().get_params().items():
        if expected[name] is not default:
            assert_deep_equal(getattr(model, name), expected[name], name)
    assert stored["reported"].keys() <= vars(model).keys()


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=format_test_id)
def test_saving_a_loaded_fixture_reproduces_its_migrated_fields(path):
    expected, stored_version = archive.unpack_tree(path.read_bytes())
    migrate_tree(expected, stored_version)
    actual, saved_version = archive.unpack_tree(save_to_bytes(load(path)))
    assert saved_version == archive.VERSION
    # A request that the user has not set is null, or false for `groups`. Each argument adds one.
    for tree in actual, expected:
        for aliases in tree["model"].get("requests", {}).values():
            for name in [name for name, alias in aliases.items() if not alias]:
                del aliases[name]
    assert_deep_equal(sort_keys(actual), sort_keys(expected))


def sort_keys(node):
    if isinstance(node, dict):
        return {name: sort_keys(node[name]) for name in sorted(node)}
    return list(map(sort_keys, node)) if isinstance(node, list) else node


def test_every_format_case_and_record_type_has_a_fixture():
    assert len(MIGRATIONS) == archive.VERSION - 1
    expected_directories = {f"format-{version + 1}" for version in range(archive.VERSION)}
    assert {path.parent.name for path in FIXTURE_PATHS} == expected_directories
    assert {path.stem for path in FIXTURE_PATHS} == set(CASE_NAMES)
    current_paths = CURRENT_FORMAT_DIRECTORY.glob("*.mdnreg")
    assert {path.stem for path in current_paths} == set(CURRENT_FIXTURE_NAMES)
    content = b"".join(path.read_bytes() for path in FIXTURE_PATHS)
    expected_keys = [f'"kind": "{kind}"' for kind in (*MODEL_KINDS, *margins.SCHEMAS)]
    expected_keys += [f'"{tag}": ' for tag in values.DECODERS]
    assert [text for text in expected_keys if text.encode() not in content] == []


@pytest.mark.parametrize("version", RELEASED_DIGESTS)
def test_released_fixtures_are_unchanged(version):
    directory = FIXTURE_DIRECTORY / f"format-{version}"
    assert compute_fixture_digest(directory) == RELEASED_DIGESTS[version]


def test_fixtures_of_a_released_format_are_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "VERSION", 1)
    with pytest.raises(SystemExit, match="Format 1 is released"):
        write_missing_fixtures(tmp_path, CASE_NAMES)
    assert not list(tmp_path.iterdir())


def test_only_missing_fixtures_of_an_unreleased_format_are_written(tmp_path, monkeypatch):
    version = max(RELEASED_DIGESTS) + 1
    monkeypatch.setattr(archive, "VERSION", version)
    (directory := tmp_path / f"format-{version}").mkdir()
    (directory / "copula.mdnreg").write_bytes(b"existing")
    write_missing_fixtures(tmp_path, ["copula", "kde"])
    assert (directory / "copula.mdnreg").read_bytes() == b"existing"
    assert_predictions_match_stored_results(directory / "kde.mdnreg")


def test_fixtures_contain_each_kind_of_table_and_a_linear_member():
    embedded, linear = (
        load(FIXTURE_DIRECTORY / "format-2" / f"{name}.mdnreg")._predictor.model.networks[-1]
        for name in ("mdn_embeddings", "mdn_linear_member")
    )
    assert set(embedded.embeddings.lookups[:, IS_STEPWISE]) == {0, 1}
    assert embedded.architecture.has_skip
    assert linear.architecture.hidden_sizes == ()
