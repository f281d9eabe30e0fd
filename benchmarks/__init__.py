"""Etude beside its peers. Each side runs in a process of its own, in turn, on an otherwise idle machine."""
