"""Finding files, and reading and writing them as text or rows."""
