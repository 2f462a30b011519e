import numpy as np
import pytest

from evolution.data.dataset import Dataset
from evolution.data.scaling import StandardizationStats, compute_clip_limit


@pytest.mark.parametrize(("placeholder", "count"), [(99999999, 3), (-9999, 200)])
def test_placeholders_do_not_affect_the_statistics(placeholder, count):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    x[:count, 0] = placeholder
    assert compute_clip_limit(x, np.arange(1000), x[count:]) == 6
    assert compute_clip_limit(x, np.arange(count, 1000), x[count:]) is None
    np.testing.assert_allclose(
        StandardizationStats.from_values("x", x, robust=True), [[0] * 3, [1] * 3], atol=0.15
    )


def test_the_stem_clips_an_array_with_placeholders():
    x = np.random.default_rng(0).normal(size=(600, 3))
    assert Dataset(x, x[:, 1]).create_task(0).stem.clip_limit is None
    x[::50, 0] = 99999999
    task = Dataset(x, x[:, 1] + x[:, 2]).create_task(0)
    assert task.stem.clip_limit == 6
    np.testing.assert_allclose(task.scales.deviation, 1, atol=0.15)


def test_skewed_sparse_and_binary_features_are_not_clipped():
    rng = np.random.default_rng(0)
    is_nonzero = rng.random(5000) < 0.01
    features = rng.lognormal(size=5000), is_nonzero * rng.normal(100, 9, 5000), is_nonzero
    x = np.stack(features, axis=1)
    assert compute_clip_limit(x, np.arange(5000), x) is None
