"""Worker pools on this machine or on a Ray cluster, and their resources."""
