"""Monitoring of a run: callbacks, progress output, TensorBoard events and network plots."""
