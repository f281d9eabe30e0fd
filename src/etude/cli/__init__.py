"""The command line, a thin layer over `api` and `workflows`. It imports torch only once a command runs."""
