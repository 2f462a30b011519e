from types import SimpleNamespace

import pytest

from evolution.cli import main
from evolution.core.budget import Budget
from evolution.layer_search.search import estimate_worker_resources


@pytest.mark.parametrize(
    ("shape", "rows", "has_start_model", "per_gpu"),
    [
        ((32, 32, 3), 50_000, False, 4),
        ((32, 32, 3), 50_000, True, 1),
        ((32, 32, 3), 500_000, False, 1),
        ((224, 224, 3), 100, False, 1),
    ],
)
def test_only_small_problems_share_a_gpu(shape, rows, has_start_model, per_gpu):
    contract, train = SimpleNamespace(input_shape=shape), SimpleNamespace(size=rows)
    data = SimpleNamespace(contract=contract, train=train)
    needs = estimate_worker_resources(data, Budget(None, 5), has_start_model=has_start_model)
    assert (needs.per_gpu, needs.max_workers) == (per_gpu, 5)


def test_the_flag_reaches_the_search(tmp_path, capsys):
    (data := tmp_path / "data.csv").write_text("x,y\n1,2\n")
    assert main(["search", str(data), "-o", str(tmp_path / "logs"), "--cluster", "local"]) == 2
    assert '--cluster must be "auto" or' in capsys.readouterr().err
