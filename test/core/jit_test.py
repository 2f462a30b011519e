import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from evolution.core.jit import compile_with_cache


def add_one(value):
    return value + 1


def count_cache_hits():
    """Compile ``add_one`` as a new process would, and return the number of cache hits."""
    kernel = compile_with_cache(numba.njit)(add_one)
    assert kernel(1) == 2
    return sum(kernel.stats.cache_hits.values())


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_corrupt_cache_file_is_recompiled_and_replaced(tmp_path, pattern):
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:30])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_full_disk_does_not_fail_the_call(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]
