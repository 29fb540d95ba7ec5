"""What the kernel says of memory, as it writes it for each version of cgroups."""

import pytest

from nemo_ckpt_fix.transfer import buffers

CGROUPS = {
    "0::/job/step": ("job", "memory.max", "memory.current", ""),
    "4:memory:/job/step": (
        "memory/job",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
    ),
    "0::/outside/the/container": (".", "memory.max", "memory.current", ""),
}


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("MEMINFO", "OWN_CGROUPS"):
        monkeypatch.setattr(buffers, name, tmp_path / name)
    monkeypatch.setattr(buffers, "CGROUPS", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("available", "is_short"), [(90, True), (110, False)])
def test_the_host(kernel, available, is_short):
    assert not buffers.is_memory_short()
    buffers.MEMINFO.write_text(
        f"MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  {available} kB\n"
    )
    assert buffers.is_memory_short() == is_short


@pytest.mark.parametrize("line", CGROUPS)
def test_a_cgroup_whose_page_cache_does_not_count(kernel, line):
    place, limit, usage, prefix = CGROUPS[line]
    buffers.OWN_CGROUPS.write_text(f"3:cpu,cpuacct:/job\n{line}\n")
    (kernel / place / "step").mkdir(parents=True)
    (kernel / place / "step" / limit).write_text("max\n")
    (kernel / place / limit).write_text("1000\n")
    (kernel / place / usage).write_text("990\n")
    for cached, is_short in ((20, True), (60, False)):
        counts = (f"{prefix}{name} {cached}\n" for name in ("active_file", "inactive_file"))
        (kernel / place / "memory.stat").write_text("".join(counts))
        assert buffers.is_memory_short() == is_short
