from types import SimpleNamespace

import psutil
import pytest

from evolution.execution import hardware, memory

VERSIONS = [
    ("", "memory.max", "memory.current", "max", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", str(2**63), "total_"),
]


@pytest.mark.parametrize(("controller", "limit", "usage", "unlimited", "prefix"), VERSIONS)
def test_ancestor_cgroup_limit_applies_without_page_cache(
    tmp_path, monkeypatch, controller, limit, usage, unlimited, prefix
):
    (group := tmp_path / controller / "job/step").mkdir(parents=True)
    (group / limit).write_text(unlimited)
    (group.parent / limit).write_text("4000\n")
    (group.parent / usage).write_text("3000\n")
    (group.parent / "memory.stat").write_text(
        f"{prefix}active_file 500\n{prefix}inactive_file 20\n"
    )
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n0:{controller}:/job/step\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_read_cgroup_limits", memory._read_cgroup_limits.__wrapped__)
    assert memory.get_usable_memory() == (4000, 1520)
    assert hardware.get_local_resources().memory == 1520


def test_macos_private_memory_excludes_mapped_files(monkeypatch):
    monkeypatch.setattr(psutil, "MACOS", True)
    sizes = SimpleNamespace(rss=900, uss=100)
    process = SimpleNamespace(memory_info=lambda: sizes, memory_full_info=lambda: sizes)
    assert memory.get_private_memory(process) == 100
