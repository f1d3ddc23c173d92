"""Model files. `docs/model-files.md` defines the format."""

import os
from types import ModuleType
from typing import Any, BinaryIO

import mdnreg
from mdnreg._persistence import archive, copula, storage
from mdnreg._persistence.migration import migrate_tree
from mdnreg._persistence.record import Record

# This module imports scikit-learn, which GaussianMixtureCopula does not need.
lazy from mdnreg._persistence import estimators

MODEL_KINDS = (
    "MDN",
    "FixedKernelMDN",
    "GMCM",
    "GMCMImputer",
    "GaussianMixtureCopula",
    "DiffusionKDE",
)


def save(model: Any, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Write a fitted model to a file that this and every later version can `load`.

    The file contains arrays and JSON, and no pickle.

    Parameters
    ----------
    model : MDN, FixedKernelMDN, GMCM, GMCMImputer, GaussianMixtureCopula or DiffusionKDE
    path : str, path-like or binary file object
        A path is used as given, and written atomically: after a failure, an earlier file is intact.

    Raises
    ------
    TypeError
        For any other object, a subclass included, or a parameter that cannot be serialized.
    ValueError
        If the model is not fitted.

    Examples
    --------
    >>> import io
    >>> from mdnreg import DiffusionKDE, load, save
    >>> file = io.BytesIO()
    >>> save(DiffusionKDE(bounds=(0, None)).fit([1.0, 2.0, 2.5, 4.0]), file)
    >>> load(io.BytesIO(file.getvalue()))
    DiffusionKDE(bounds=(0, None))
    """
    kind = type(model).__name__
    if kind not in MODEL_KINDS or type(model) is not getattr(mdnreg, kind):
        raise TypeError(
            f"model must be exactly one of {', '.join(MODEL_KINDS)}, not {type(model)}. A model "
            "file stores no code, so use pickle for a subclass or a pipeline."
        )
    fields = _get_serializer(kind).write_model(model)
    try:
        content = archive.pack_tree({"kind": kind, "model": fields}, archive.VERSION)
        # Detect an unloadable file now, while the model is still in memory.
        _deserialize_model(content)
    except ValueError as error:
        raise ValueError(f"This {kind} cannot be saved: {error}") from None
    storage.write_bytes(content, path)


def load(path: str | os.PathLike[str] | BinaryIO) -> Any:
    """Read a model that `save` wrote, in this or any earlier version.

    No code from the file is run, and its contents are checked before they are used.

    Parameters
    ----------
    path : str, path-like or binary file object
        A file object is read from its position to its end.

    Returns
    -------
    MDN, FixedKernelMDN, GMCM, GMCMImputer, GaussianMixtureCopula or DiffusionKDE

    Raises
    ------
    ValueError
        If the file is not a model file, is truncated or altered, or has a newer format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from mdnreg import GaussianMixtureCopula, load, save
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "copula.mdnreg")
    ...     save(GaussianMixtureCopula([1], [[0, 0]], [[[1, 0.5], [0.5, 1]]]), path)
    ...     load(path)
    <GaussianMixtureCopula: 1 components, 2 columns>
    """
    try:
        return _deserialize_model(storage.read_bytes(path, archive.SIGNATURE))
    except ValueError as error:
        source = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the model"
        raise ValueError(f"Cannot load {source}: {error}") from None


def _deserialize_model(content: bytes) -> Any:
    tree, version = archive.unpack_tree(content)
    migrate_tree(tree, version)
    document = Record(tree)
    kind = document.read_choice("kind", MODEL_KINDS)
    model = _get_serializer(kind).read_model(document.read_record("model"), getattr(mdnreg, kind))
    document.require_all_read()
    return model


def _get_serializer(kind: str) -> ModuleType:
    """Return the module that defines `write_model` and `read_model` for the class named `kind`."""
    return copula if kind == "GaussianMixtureCopula" else estimators
