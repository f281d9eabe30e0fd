"""Development scripts, which `make docs`, `make check-wheel` and `make gpu-check` run."""
