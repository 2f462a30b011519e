"""Gradient-free optimization of a Keras model's weights with evolution strategies."""

from evolution.weights.api import evolve
from evolution.weights.classification_report import ClassReport
from evolution.weights.objectives import Network
from evolution.weights.result import Result, load
from evolution.weights.strategies import ES, PBIL, Strategy

__all__ = ["ES", "PBIL", "ClassReport", "Network", "Result", "Strategy", "evolve", "load"]
