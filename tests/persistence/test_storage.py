"""Saving to and loading from paths and file objects."""

import errno
import gzip
import io
import os
import stat

import pytest

from mdnreg import load, save
from tests.persistence.cases import assert_deep_equal, get_fitted_model, save_to_bytes

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def model():
    return get_fitted_model("copula")


def test_path_is_used_unchanged(model, tmp_path):
    for path in tmp_path / "no suffix é", str(tmp_path / ("x" * 120)):
        save(model, path)
        assert_deep_equal(load(path), model)
    assert len(list(tmp_path.iterdir())) == 2


def test_file_object_is_used_from_its_position_and_left_open(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        file.write(b"header")
        save(model, file)
        assert not file.closed
    with gzip.open(tmp_path / "model.gz") as file:
        file.read(6)
        assert_deep_equal(load(file), model)
        assert not file.closed


def test_partial_writes_are_completed(model):
    class PartialWriteStream(io.BytesIO):
        def write(self, data):
            return super().write(data[:100])

    save(model, file := PartialWriteStream())
    assert file.getvalue() == save_to_bytes(model)


@pytest.mark.parametrize("path", [io.StringIO(), 1, None, b"PK"])
def test_invalid_path_type_is_rejected(model, path):
    with pytest.raises(TypeError, match="binary mode"):
        save(model, path)
    with pytest.raises(TypeError, match="binary mode"):
        load(path)


def test_error_messages_include_the_path(model, tmp_path):
    with pytest.raises(FileNotFoundError, match="model_file"):
        save(model, tmp_path / "absent" / "model_file")
    with pytest.raises(FileNotFoundError, match="model_file"):
        load(tmp_path / "model_file")
    (tmp_path / "model_file").write_bytes(save_to_bytes(model)[:-1])
    with pytest.raises(ValueError, match=r"model_file.*truncated"):
        load(tmp_path / "model_file")


def test_other_file_type_is_rejected_without_reading_it_all():
    with pytest.raises(ValueError, match="not an mdnreg model file"):
        load(file := io.BytesIO(b"x,y\n" * 1000))
    assert file.tell() < 10


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_failed_save_preserves_the_existing_file(
    model, tmp_path, monkeypatch, function_name, error
):
    def raise_error(*_):
        raise error

    (path := tmp_path / "model").write_bytes(b"previous")
    monkeypatch.setattr(os, function_name, raise_error)
    with pytest.raises(type(error)):
        save(model, path)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"previous"]


@requires_posix
def test_permissions_match_an_ordinary_write(model, tmp_path, monkeypatch):
    (existing_path := tmp_path / "existing").touch()
    save(model, path := tmp_path / "model")
    assert path.stat().st_mode == existing_path.stat().st_mode
    path.chmod(0o640)
    save(model, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    # The superuser may write to any file, so a read-only one is simulated.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="existing"):
        save(model, existing_path)
    assert not existing_path.read_bytes()


@requires_posix
def test_symbolic_link_is_followed(model, tmp_path):
    (link := tmp_path / "latest").symlink_to("model")
    for _ in "dangling", "existing":
        save(model, link)
        assert link.is_symlink()
        assert (tmp_path / "model").read_bytes() == save_to_bytes(model)


@requires_posix
def test_pipe_is_written_to_and_not_replaced(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(model, pipe)
        assert_deep_equal(load(reader), model)
    assert pipe.is_fifo()
