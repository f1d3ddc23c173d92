"""The container format: a tree of JSON values and arrays, as a zip of a JSON file and .npy files.

Members are uncompressed, cannot overlap and are each referenced once, so the memory that a loaded
tree uses is proportional to the size of its file.
"""

import hashlib
import io
import itertools
import json
import math
import re
import sys
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mdnreg

VERSION = 2
SIGNATURE = b"PK\x03\x04"
MANIFEST_NAME = "model.json"
# The JSON parser and the decoders are recursive, so the nesting depth is limited.
MAX_DEPTH = 32
# The length of a SHA-256 digest in hexadecimal.
DIGEST_SIZE = 64
DTYPE_PATTERN = r"\|[biu]1|<[iuf][248]|<U[1-9]\d{0,5}"
# NumPy's reader is not used, because it evaluates the header and allocates any declared shape.
NPY_PREFIX = b"\x93NUMPY\x01\x00"
# The header is a dict with these three entries, in any order. Its white space is removed first.
NPY_ENTRY_PATTERNS = (
    rf"'descr':'(?P<descr>{DTYPE_PATTERN})'",
    r"'fortran_order':(?P<fortran_order>False|True)",
    r"'shape':\((?P<shape>(?:\d{1,18},){0,7}(?:\d{1,18},?)?)\)",
)
NPY_HEADER_PATTERNS = [
    re.compile(rf"\{{{','.join(entries)},?\}}", re.ASCII)
    for entries in itertools.permutations(NPY_ENTRY_PATTERNS)
]
# The code of Unix in a zip's directory. The default depends on the platform.
ZIP_CREATE_SYSTEM = 3


def pack_tree(tree: dict[str, Any], version: int) -> bytes:
    """Return the content of a model file that stores `tree`, which has format `version`."""
    members: dict[str, bytes] = {}

    def store_array(array: NDArray[Any]) -> dict[str, str]:
        name, buffer = f"{len(members)}.npy", io.BytesIO()
        little_endian = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        np.lib.format.write_array(buffer, little_endian, version=(1, 0), allow_pickle=False)
        members[name] = buffer.getvalue()
        return {"npy": name}

    header = {"format": "mdnreg", "version": version, "written_by": mdnreg.__version__}
    manifest = json.dumps(header | tree, default=store_array, allow_nan=False, indent=1)
    return zip_with_digest({MANIFEST_NAME: manifest.encode()} | members)


def zip_with_digest(members: dict[str, bytes]) -> bytes:
    """Return a zip of `members` whose trailing comment is the digest of all preceding bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, content in members.items():
            # A default ZipInfo has a fixed date, which makes the output deterministic.
            entry = zipfile.ZipInfo(name)
            entry.create_system = ZIP_CREATE_SYSTEM
            file.writestr(entry, content)
        file.comment = bytes(DIGEST_SIZE)
    content = buffer.getvalue()
    return content[:-DIGEST_SIZE] + _compute_digest(content)


def unpack_tree(content: bytes) -> tuple[dict[str, Any], int]:
    """Validate the container, and return its tree without the header, and its format version."""
    if not content.startswith(SIGNATURE):
        raise ValueError("it is not an mdnreg model file." if content else "the file is empty.")
    members = _read_members(content)
    if MANIFEST_NAME not in members:
        raise ValueError(f"it is not an mdnreg model file, as it has no {MANIFEST_NAME}.")
    tree = _parse_manifest(members.pop(MANIFEST_NAME))
    # A newer format may use a different checksum, so the version is checked first.
    version = _pop_header(tree)
    if content[-DIGEST_SIZE:] != _compute_digest(content):
        raise ValueError("the file is truncated or altered, as its checksum does not match.")
    tree = {name: _resolve_arrays(value, members) for name, value in tree.items()}
    if members:
        raise ValueError(f"the member {next(iter(members))!r:.60} is not referenced.")
    return tree, version


def _compute_digest(content: bytes) -> bytes:
    """Return the digest of `content` without its last DIGEST_SIZE bytes."""
    return hashlib.sha256(memoryview(content)[:-DIGEST_SIZE]).hexdigest().encode()


def _read_members(content: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as file:
            entries = file.infolist()
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                raise ValueError("a member is compressed")
            if sum(entry.compress_size for entry in entries) > len(content):
                raise ValueError("its members declare more bytes than it has")
            if len(set(file.namelist())) < len(entries):
                raise ValueError("two members have the same name")
            # zipfile only warns about these.
            if len({entry.header_offset for entry in entries}) < len(entries):
                raise ValueError("two members have the same offset")
            return {entry.filename: file.read(entry) for entry in entries}
    except (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError) as error:
        raise ValueError(f"the file is truncated or altered ({error!s:.200}).") from None


def _parse_manifest(manifest: bytes) -> Any:
    # Measure the nesting depth before parsing, from the brackets outside string literals.
    characters = np.frombuffer(manifest.replace(rb"\\", b"").replace(rb"\"", b""), np.uint8)
    characters = characters[~np.logical_xor.accumulate(characters == ord('"'))]
    is_opening, is_closing = np.isin(characters, list(b"[{")), np.isin(characters, list(b"]}"))
    if (is_opening.astype(np.int8) - is_closing).cumsum().max(initial=0) > MAX_DEPTH:
        raise ValueError(f"{MANIFEST_NAME} is nested more than {MAX_DEPTH} levels deep.")
    try:
        return json.loads(manifest.decode())
    except ValueError as error:
        raise ValueError(f"{MANIFEST_NAME} is not valid JSON ({error}).") from None


def _pop_header(tree: Any) -> int:
    """Remove the header fields from `tree`, and return their format version if it is supported."""
    if not isinstance(tree, dict) or tree.pop("format", None) != "mdnreg":
        raise ValueError("it is not an mdnreg model file.")
    version, written_by = tree.pop("version", None), tree.pop("written_by", None)
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version, {version!r:.40}, is not valid.")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version!s:.40}, from mdnreg {written_by!s:.40}, which is "
            f"newer than the version {VERSION} that mdnreg {mdnreg.__version__} reads. "
            "Upgrade mdnreg."
        )
    return version


def _resolve_arrays(node: Any, members: dict[str, bytes]) -> Any:
    """Replace each `{"npy": name}` under `node` with its array, and remove it from `members`."""
    if isinstance(node, list):
        return [_resolve_arrays(item, members) for item in node]
    if not isinstance(node, dict):
        return node
    if node.keys() != {"npy"}:
        return {name: _resolve_arrays(value, members) for name, value in node.items()}
    name = node["npy"]
    if not isinstance(name, str) or name not in members:
        raise ValueError(f"the member {name!r:.60} is missing, or is used twice.")
    return _parse_array(name, members.pop(name))


def _parse_array(name: str, content: bytes) -> NDArray[Any]:
    # Bytes 8 and 9 give the length of the remainder of the header.
    offset = 10 + int.from_bytes(content[8:10], "little")
    text = b"".join(content[10:offset].split()).replace(b'"', b"'").decode("latin-1")
    header = next(filter(None, (pattern.fullmatch(text) for pattern in NPY_HEADER_PATTERNS)), None)
    if not header or not content.startswith(NPY_PREFIX) or offset > len(content):
        raise ValueError(f"the member {name!r:.60} is not a numeric or string array.")
    dtype: np.dtype[Any] = np.dtype(header["descr"])
    shape = [int(n) for n in header["shape"].split(",") if n]
    data = memoryview(content)[offset:]
    # The second condition is for empty arrays, whose other dimensions the data do not bound.
    if math.prod(shape) * dtype.itemsize != len(data) or max(shape, default=0) > len(content):
        raise ValueError(f"the member {name!r:.60} does not match its declared shape {shape}.")
    if dtype.kind == "U" and np.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
        raise ValueError(f"the member {name!r:.60} is not valid text.")
    values = np.frombuffer(data, dtype)
    array = values.reshape(shape, order="F" if header["fortran_order"] == "True" else "C")
    return array.astype(dtype.newbyteorder("="), order="C")
