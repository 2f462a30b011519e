"""Evolution finds a neural network for your problem and hands back an ordinary Keras model.

Importing it loads neither Keras, TensorFlow nor numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evolution import layers
from evolution.core.budget import StopReason
from evolution.core.errors import (
    ClusterError,
    ConstraintError,
    DirectoryError,
    EvolutionError,
    FormatError,
    GraphError,
    ParameterError,
    ParameterTypeError,
    SearchError,
    ShapeError,
    SpaceExhaustedError,
    WorkerError,
)
from evolution.encoding.complex_edge import ComplexEdge
from evolution.encoding.edge import Edge
from evolution.encoding.fixed_edge import FixedEdge
from evolution.encoding.genes import Choice, FloatRange, IntRange
from evolution.encoding.mutable_edge import MutableEdge
from evolution.encoding.mutations import MUTATIONS, Change, mutate
from evolution.encoding.one_of import OneOf
from evolution.encoding.serialization import from_json, to_json
from evolution.encoding.shared import Shared
from evolution.evolve.evolve_strategy import AgingEvolution, RandomSearch, aging_evolution
from evolution.evolve.pareto_evolution import ParetoEvolution
from evolution.evolve.study import Study
from evolution.evolve.trial import Trial, TrialKind, TrialState
from evolution.layer_search.hierarchy import three_level_space
from evolution.monitoring.callbacks import Callback
from evolution.plan.builder import Primitive
from evolution.plan.constraints import (
    MaxCount,
    MaxDepth,
    MaxFlops,
    MaxParams,
    MinCount,
    NeverFollows,
    Violation,
)
from evolution.plan.lowering import lower
from evolution.plan.plan import Plan
from evolution.train import probe

if TYPE_CHECKING:
    from evolution.data.metrics import Metric
    from evolution.data.paths import DataFile
    from evolution.deploy import MaxFileSize, MaxLatency, export
    from evolution.estimators import EvolutionClassifier, EvolutionRegressor
    from evolution.html_report import write_report
    from evolution.layer_search.result import Result
    from evolution.layer_search.search import get_default_space, search
    from evolution.loading import load
    from evolution.train.model import build
    from evolution.train.recipe import Recipe

layers.Keras.measure = probe.measure_layer

_LAZY = {
    "DataFile": "data.paths",
    "EvolutionClassifier": "estimators",
    "EvolutionRegressor": "estimators",
    "MaxFileSize": "deploy",
    "MaxLatency": "deploy",
    "Metric": "data.metrics",
    "Recipe": "train.recipe",
    "Result": "layer_search.result",
    "build": "train.model",
    "export": "deploy",
    "get_default_space": "layer_search.search",
    "load": "loading",
    "search": "layer_search.search",
    "write_report": "html_report",
}

__all__ = [
    "MUTATIONS",
    "AgingEvolution",
    "Callback",
    "Change",
    "Choice",
    "ClusterError",
    "ComplexEdge",
    "ConstraintError",
    "DataFile",
    "DirectoryError",
    "Edge",
    "EvolutionClassifier",
    "EvolutionError",
    "EvolutionRegressor",
    "FixedEdge",
    "FloatRange",
    "FormatError",
    "GraphError",
    "IntRange",
    "MaxCount",
    "MaxDepth",
    "MaxFileSize",
    "MaxFlops",
    "MaxLatency",
    "MaxParams",
    "Metric",
    "MinCount",
    "MutableEdge",
    "NeverFollows",
    "OneOf",
    "ParameterError",
    "ParameterTypeError",
    "ParetoEvolution",
    "Plan",
    "Primitive",
    "RandomSearch",
    "Recipe",
    "Result",
    "SearchError",
    "ShapeError",
    "Shared",
    "SpaceExhaustedError",
    "StopReason",
    "Study",
    "Trial",
    "TrialKind",
    "TrialState",
    "Violation",
    "WorkerError",
    "aging_evolution",
    "build",
    "export",
    "from_json",
    "get_default_space",
    "layers",
    "load",
    "lower",
    "mutate",
    "search",
    "three_level_space",
    "to_json",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in ("neat", "weights"):
        return import_module(f"evolution.{name}")
    if name in _LAZY:
        return getattr(import_module(f"evolution.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'evolution' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "neat", "weights"]
