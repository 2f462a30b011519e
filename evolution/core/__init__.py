"""Types, errors and argument validation that all packages share."""
