"""The user's data as a Task: read, checked, labelled, split and given a metric."""
