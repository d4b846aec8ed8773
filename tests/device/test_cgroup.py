import pytest

from dsbatch.device.cgroup import Cgroups

V2 = "0::/jobs/7", "", "memory.max", "memory.current", "inactive_file", "max"
V1 = (
    "4:memory:/jobs/7",
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
    2**63,
)


@pytest.mark.parametrize(("line", "mount", "limit", "use", "cache", "none"), [V1, V2])
def test_a_parents_limit_counts_and_file_cache_is_free(tmp_path, line, mount, limit, use, cache, none):
    (tmp_path / "membership").write_text(f"1:cpu:/\n{line}\n")
    for group, most in (("jobs", 1000), ("jobs/7", none)):
        (folder := tmp_path / mount / group).mkdir(parents=True)
        for name, content in ((limit, most), (use, 700), ("memory.stat", f"anon 5\n{cache} 100")):
            (folder / name).write_text(f"{content}\n")
    groups = Cgroups.own(tmp_path / "membership", tmp_path)
    assert groups.capped(8000, 5000) == (1000, 400)
    assert groups.capped(8000, 300) == (1000, 300)
    assert Cgroups.own(tmp_path / "absent", tmp_path).capped(8000, 5000) == (8000, 5000)
