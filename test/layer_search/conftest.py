from types import SimpleNamespace

import numpy as np
import pytest
from fake_pool import FakePool

import evolution as ev
from evolution import layers as L
from evolution.core import budget


@pytest.fixture(scope="session")
def rings():
    """Points labelled by their distance from the origin, in three classes named by text."""
    x = np.random.default_rng(0).normal(size=(600, 2)) * [1, 1000] + [0, 5000]
    radius = np.hypot(x[:, 0], x[:, 1] / 1000 - 5)
    return x, np.array(["near", "middle", "far"])[np.digitize(radius, [0.9, 1.5])]


@pytest.fixture(scope="session")
def fast_search_options():
    """Options for a search of a few seconds."""
    dense = L.Dense(ev.IntRange(8, 32, step=4, start=24), normalize=True)
    space = ev.MutableEdge([dense, L.Identity()], min_vertices=3, max_vertices=4)
    return {"space": space, "recipe": ev.Recipe(trial_steps=40), "seed": 0, "verbose": False}


@pytest.fixture
def simulation(monkeypatch):
    """The state of a simulated worker pool.

    ``inject_fault(request)`` may return an exception that fails ``request``, or ``"hang"``.
    With no ``step_seconds``, a step takes its cost divided by ``speed``.
    """
    simulation = SimpleNamespace(
        now=0.0,
        step_seconds=0.1,
        requests=[],
        inject_fault=lambda request: None,
        score_per_param=0,
        speed=1e10,
        compute_loss=lambda request, steps: 0,
    )
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: simulation.now))
    monkeypatch.setattr(FakePool, "simulation", simulation)
    monkeypatch.setattr("evolution.layer_search.search.WorkerPool", FakePool)
    return simulation
