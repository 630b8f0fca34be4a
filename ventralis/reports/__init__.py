"""`report.html` and its figures, built only from the files in a run directory."""

from ventralis.reports.writer import write_report

__all__ = ["write_report"]
