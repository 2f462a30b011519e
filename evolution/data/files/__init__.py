"""Reads data files into arrays and DataFrames. Reading never executes code from a file."""

from evolution.data.files.loaded import Loaded
from evolution.data.files.reader import read

__all__ = ["Loaded", "read"]
