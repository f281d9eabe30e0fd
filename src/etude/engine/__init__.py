"""The one loop, its checkpoints and its run folder."""
