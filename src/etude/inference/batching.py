"""MOVING: import these from their new homes."""

from etude.tasks.batching import rows_at_once as rows_at_once
