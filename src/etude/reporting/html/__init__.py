"""`report.html`: one page for a run, or for several. It is made from their files, without PyTorch."""
