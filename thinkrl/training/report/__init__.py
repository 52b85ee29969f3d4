"""The offline page that shows a run, or several side by side. Nothing here imports torch."""

from thinkrl.training.report.page import REPORT, write_report

__all__ = ["REPORT", "write_report"]
