"""Writes a self-contained HTML report for a run of any mode."""

from evolution.html_report.report import write_report

__all__ = ["write_report"]
