"""Model export, and the constraints on an exported file's size and latency."""

from evolution.deploy.constraints import MaxFileSize, MaxLatency
from evolution.deploy.conversion import ExportError
from evolution.deploy.exporting import export
from evolution.deploy.report import Export

__all__ = ["Export", "ExportError", "MaxFileSize", "MaxLatency", "export"]
