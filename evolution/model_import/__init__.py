"""Imports a trained Keras model as the genome and weights that a search starts from."""
