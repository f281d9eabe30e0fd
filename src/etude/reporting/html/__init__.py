"""`report.html`: one page for a run, or for several. It is made from their files, without PyTorch."""

from etude.reporting.html.run_page import ReportFile

__all__ = ["ReportFile"]
