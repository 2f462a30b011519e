"""Importers for the files and the C fitness functions of other NEAT libraries."""

from evolution.neat.foreign.c_fitness import CFitness
from evolution.neat.foreign.multineat import load_multineat_genome
from evolution.neat.foreign.neat_python_config import Config, load_neat_python_config
from evolution.neat.foreign.neat_python_network import load_neat_python_network

__all__ = [
    "CFitness",
    "Config",
    "load_multineat_genome",
    "load_neat_python_config",
    "load_neat_python_network",
]
