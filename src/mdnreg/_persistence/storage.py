"""Read and write bytes at a path or in a binary file object."""

import errno
import io
import os
import secrets
import shutil
from pathlib import Path
from typing import Any


def read_bytes(source: Any, signature: bytes) -> bytes:
    """Return the content of `source`, or only its first bytes if they differ from `signature`."""
    if not _is_stream(source, "read"):
        with open(source, "rb") as file:
            return read_bytes(file, signature)
    prefix = source.read(len(signature))
    return prefix + source.read() if signature.startswith(prefix) else prefix


def write_bytes(content: bytes, destination: Any) -> None:
    """Write `content` to a stream or a path. A regular file is replaced atomically."""
    if _is_stream(destination, "write"):
        # An unbuffered stream may perform a partial write.
        while (n_written := destination.write(content)) is not None and n_written < len(content):
            content = content[n_written:]
    elif os.path.exists(destination) and not os.path.isfile(destination):
        # A pipe or a device must be written to, not replaced.
        Path(destination).write_bytes(content)
    else:
        try:
            _replace_atomically(Path(os.path.realpath(destination)), content)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(destination)) from None


def _replace_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`, or leave it unchanged if any step fails."""
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    # The tempfile module would create a file that only its owner can read.
    temporary_path = path.with_name(f".mdnreg-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_stream(path: Any, method_name: str) -> bool:
    """Return True for a binary file object and False for a path. Raise TypeError otherwise."""
    if isinstance(path, str | os.PathLike):
        return False
    if isinstance(path, io.TextIOBase) or not hasattr(path, method_name):
        raise TypeError(
            f"path must be a str, a path or a file opened in binary mode, not {type(path)}."
        )
    return True
