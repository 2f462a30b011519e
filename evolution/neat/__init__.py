"""NEAT: evolves a network neuron by neuron (Stanley and Miikkulainen 2002)."""

from evolution.neat.activations import add_activation
from evolution.neat.champion import Champion
from evolution.neat.genes import Link, Neuron
from evolution.neat.genome import Genome, Network, Networks
from evolution.neat.gym import GymTask
from evolution.neat.hyper.genome import HyperGenome
from evolution.neat.hyper.positions import grid, line
from evolution.neat.hyper.substrate import Layer, Substrate
from evolution.neat.kernels.activations import ACTIVATIONS
from evolution.neat.kernels.forward import activate, activate_member, member, reset
from evolution.neat.novelty import Archive, Novelty
from evolution.neat.population import Population
from evolution.neat.ranking import Ranking
from evolution.neat.result import Result, load
from evolution.neat.search import evolve
from evolution.neat.settings import Settings
from evolution.storage.checkpoint import Branch

__all__ = [
    "ACTIVATIONS",
    "Archive",
    "Branch",
    "Champion",
    "Genome",
    "GymTask",
    "HyperGenome",
    "Layer",
    "Link",
    "Network",
    "Networks",
    "Neuron",
    "Novelty",
    "Population",
    "Ranking",
    "Result",
    "Settings",
    "Substrate",
    "activate",
    "activate_member",
    "add_activation",
    "evolve",
    "grid",
    "line",
    "load",
    "member",
    "reset",
]
