"""Genomes: edges, the graphs that nest them, their mutations and their JSON form."""
