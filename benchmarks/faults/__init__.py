"""Fault injection into real runs of every mode. ``docs/faults.md`` has the results."""
