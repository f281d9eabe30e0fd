"""MOVING: import these from their new homes."""

from etude.hf.task_config import build_cloze_head as build_cloze_head
