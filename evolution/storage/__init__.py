"""Run directories, checkpoints and atomic file operations."""
