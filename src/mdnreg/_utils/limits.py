"""The memory that this process may use, and the checks and block sizes that keep calls within it.

A call whose result or working memory grows faster than its input passes its estimate to
`require_memory` before it allocates, and one whose time does has a limit in `require_at_most`. A
loop over rows takes its block size from `get_block_size`, which bounds both the temporary arrays
and the time between two checks for KeyboardInterrupt. A compiled call that cannot be divided into
blocks goes through `run_native_call`.
"""

import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from mdnreg._utils.parallel import run_interruptibly
from mdnreg._utils.types import Array

if sys.platform != "win32":
    import resource

PROCESS_DIRECTORY = Path("/proc/self")
# The file that holds a control group's limit, by the type of its file system: v2 and v1.
CGROUP_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}
# The memory size that is assumed where `os.sysconf` is unavailable, as on Windows.
FALLBACK_MEMORY_BYTES = 2**36
# Reading the limits takes longer than a small call, so smaller estimates are not checked.
MIN_CHECKED_BYTES = 2**24
# This many vectorized multiplications take up to 0.1 s, and a thread starts in 0.1 ms.
MIN_INTERRUPTIBLE_OPERATIONS = 2**28
# The number of such operations that evaluating one kernel at one point is worth.
OPERATIONS_PER_KERNEL = 32


class MemoryLimit(NamedTuple):
    """The bytes that this process may still allocate, and the name of the limit that sets them."""

    available_bytes: float
    source: str


def require_memory(n_bytes: float, operation: str, remedy: str) -> None:
    """Raise ValueError if `n_bytes` exceeds the available memory.

    Such an operation would otherwise swap, or be killed by the operating system.
    """
    if n_bytes > MIN_CHECKED_BYTES and n_bytes > (limit := get_memory_limit()).available_bytes:
        raise ValueError(
            f"{operation} would need about {_format_gigabytes(n_bytes)} of memory, and "
            f"{limit.source} leaves {_format_gigabytes(limit.available_bytes)}. {remedy}"
        )


def require_at_most(count: int, max_count: int, operation: str, unit: str, remedy: str) -> None:
    """Raise ValueError if `count` exceeds `max_count`, beyond which `operation` is too slow."""
    if count > max_count:
        raise ValueError(
            f"{operation} accepts at most {max_count:,} {unit}, because its time grows faster than "
            f"their number; got {count:,}. {remedy}"
        )


def get_block_size(
    row_cost: float, block_cost: float, *, min_rows: int = 1, max_rows: int = sys.maxsize
) -> int:
    """Return the number of rows whose cost, in bytes, values or operations, is `block_cost`."""
    return min(max(int(block_cost / max(row_cost, 1)), min_rows), max_rows)


def run_native_call[Result](n_operations: float, call: Callable[[], Result]) -> Result:
    """Return `call()`, from another thread if its estimated `n_operations` could delay Ctrl-C."""
    return call() if n_operations < MIN_INTERRUPTIBLE_OPERATIONS else run_interruptibly(call)


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """Return the result of `numpy.linalg.eigh`, without delaying KeyboardInterrupt."""
    return run_native_call(len(matrix) ** 3, lambda: np.linalg.eigh(matrix))


def get_memory_limit() -> MemoryLimit:
    """Return the tightest limit, less what this process already uses.

    The usage of other processes is ignored, so that whether a call is refused is reproducible.
    """
    virtual_bytes, private_bytes = _read_memory_usage(PROCESS_DIRECTORY)
    physical_bytes = FALLBACK_MEMORY_BYTES
    limits = []
    if sys.platform != "win32":
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if (address_bytes := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(MemoryLimit(address_bytes - virtual_bytes, "RLIMIT_AS"))
    cgroup_bytes = read_cgroup_limit(PROCESS_DIRECTORY)
    return min(
        MemoryLimit(physical_bytes - private_bytes, "this machine's memory"),
        MemoryLimit(cgroup_bytes - private_bytes, "the container's limit"),
        *limits,
    )


def read_cgroup_limit(process_directory: Path) -> float:
    """Return the lowest memory limit of a process's control groups in bytes, or infinity."""
    contents = (_read_text(path).strip() for path in _find_limit_files(process_directory))
    # Version 2 writes "max" for no limit, and version 1 a number near 2**63.
    return min((int(text) for text in contents if text.isdecimal()), default=math.inf)


@cache
def _find_limit_files(process_directory: Path) -> list[Path]:
    """Return the limit files of a process's control groups and of their visible ancestors."""
    groups = {}
    for line in _read_text(process_directory / "cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    paths = []
    for file_system, root, mount_point in _parse_cgroup_mounts(process_directory):
        if path := groups.get(file_system):
            # A container may mount its own group, while `cgroup` gives the path on the host.
            relative = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            name = CGROUP_LIMIT_FILES[file_system]
            paths += [Path(mount_point, parent, name) for parent in (relative, *relative.parents)]
    return paths


def _parse_cgroup_mounts(process_directory: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the type, root and mount point of each hierarchy that can limit memory. See proc(5)."""
    for line in _read_text(process_directory / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        match mount.split(), source.split():
            case [_, _, _, root, mount_point, *_], [file_system, *_, options] if (
                file_system == "cgroup2"
                or (file_system == "cgroup" and "memory" in options.split(","))
            ):
                yield file_system, root, mount_point


def _read_memory_usage(process_directory: Path) -> tuple[int, int]:
    """Return the bytes of address space, and of resident memory that no file backs, or zeros."""
    fields = _read_text(process_directory / "statm").split()[:3] or ["0"] * 3
    virtual_bytes, resident_bytes, shared_bytes = (int(pages) * mmap.PAGESIZE for pages in fields)
    return virtual_bytes, resident_bytes - shared_bytes


def _read_text(path: Path) -> str:
    """Return the contents of `path`, or "" if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _format_gigabytes(n_bytes: float) -> str:
    gigabytes = max(n_bytes, 0) / 2**30
    return f"{gigabytes:,.{0 if gigabytes >= 10 else 2}f} GB"
