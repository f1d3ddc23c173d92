"""The memory limits of control groups, which are read from files that the tests create."""

import math
import mmap

import pytest

from mdnreg import GaussianMixtureCopula
from mdnreg._utils import limits

GIGABYTE = 2**30
V2_MOUNT = "30 25 0:26 {root} {directory} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 25 0:27 {root} {directory}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {root} {directory}/memory rw - cgroup cgroup rw,memory\n"
)
V1_FILE, V1_UNLIMITED = "memory.limit_in_bytes", 9223372036854771712

# The process's `cgroup`, its mounts and their root, the files of limits, and the expected limit.
CGROUPS = {
    "v2 namespace": ("0::/", V2_MOUNT, "/", {"memory.max": 500}, 500),
    "v2 unlimited": ("0::/", V2_MOUNT, "/", {"memory.max": "max"}, math.inf),
    "v2 ancestor": (
        "0::/pod/job",
        V2_MOUNT,
        "/",
        {"pod/memory.max": 300, "pod/job/memory.max": "max", "other/memory.max": 1},
        300,
    ),
    "v1 host": (
        "5:cpu,cpuacct:/other\n4:memory:/batch/job",
        V1_MOUNTS,
        "/",
        {f"memory/{V1_FILE}": V1_UNLIMITED, f"memory/batch/job/{V1_FILE}": 700},
        700,
    ),
    "v1 container": ("4:memory:/docker/a", V1_MOUNTS, "/docker/a", {f"memory/{V1_FILE}": 9}, 9),
    "hybrid": ("4:memory:/\n0::/", V1_MOUNTS + V2_MOUNT, "/", {f"memory/{V1_FILE}": 8}, 8),
    "malformed": ("text", "text\n1 2 - 3\n", "/", {}, math.inf),
}


def create_process_directory(directory, cgroup, mounts, root, files):
    for name, limit in files.items():
        path = directory / "cgroups" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    (directory / "cgroup").write_text(f"{cgroup}\n")
    (directory / "mountinfo").write_text(mounts.format(root=root, directory=directory / "cgroups"))


@pytest.mark.parametrize("name", CGROUPS)
def test_cgroup_limit_is_lowest_among_ancestors(name, tmp_path):
    *description, expected = CGROUPS[name]
    create_process_directory(tmp_path, *description)
    assert limits.read_cgroup_limit(tmp_path) == expected


def test_missing_files_mean_no_limit(tmp_path):
    assert limits.read_cgroup_limit(tmp_path) == math.inf


def test_call_is_refused_beyond_unused_part_of_container_limit(tmp_path, monkeypatch):
    create_process_directory(tmp_path, "0::/", V2_MOUNT, "/", {"memory.max": GIGABYTE})
    # Three quarters of the limit are resident, of which files back a third.
    pages = GIGABYTE // mmap.PAGESIZE
    (tmp_path / "statm").write_text(f"{pages} {3 * pages // 4} {pages // 4} 0 0 0 0\n")
    monkeypatch.setattr(limits, "PROCESS_DIRECTORY", tmp_path)
    copula = GaussianMixtureCopula([1.0], [[0.0, 0.0]], [[[1.0, 0.0], [0.0, 1.0]]])
    with pytest.raises(ValueError, match=r"0\.75 GB of memory.*container's limit leaves 0\.50 GB"):
        copula.sample(3 * GIGABYTE // 64)
