"""What `make docs` and `make check-wheel` run."""
