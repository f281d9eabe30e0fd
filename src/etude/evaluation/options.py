"""MOVING: import these from their new homes."""

from etude.evaluation.registry import EvalOptions as EvalOptions
from etude.evaluation.result import EvalResult as EvalResult
