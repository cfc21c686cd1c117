import os

import pytest

from fedrt.base.limits import cpu_quota, memory_bytes

V1 = {"cpu/job/cpu.cfs_period_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}
UNLIMITED = "9223372036854771712\n"


@pytest.fixture
def host(tmp_path):
    def make(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("0::/a", {"b/cpu.max": "100000 100000\n"}, None),
        ("4:cpu,cpuacct:/job\n0::/", V1 | {"cpu/job/cpu.cfs_quota_us": "400000\n"}, 4),
        # A container has its own group mounted at the top.
        ("4:cpu,cpuacct:/docker/1f", V1 | {"cpu/cpu.cfs_quota_us": "50000\n"}, 1),
        ("4:cpu:/job", V1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, None),
        ("", {}, None),
    ],
)
def test_the_tightest_control_group_sets_the_quota(host, groups, files, expected):
    assert cpu_quota(host(groups, files)) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "max\n"}, 40_000),
        ("0::/", {"memory.max": "50000\n"}, 40_000),
        ("0::/a/b", {"a/memory.max": "3000\n", "a/b/memory.max": "max\n"}, 3000),
        ("0::/a/b", {"a/memory.max": "3000\n", "a/b/memory.max": "2000\n"}, 2000),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": UNLIMITED}, 40_000),
        ("4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": "700\n"}, 700),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "700\n"}, 700),
        ("4:memory:/a\n3:cpu:/b", {"memory/b/memory.limit_in_bytes": "700\n"}, 40_000),
        ("", {}, 40_000),
    ],
)
def test_memory_is_the_tightest_limit_or_the_hosts(host, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 10, "SC_PAGE_SIZE": 4000}.get)
    assert memory_bytes(host(groups, files)) == expected
