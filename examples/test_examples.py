"""Etude's test matrix, on the objective and the callback beside this file: `pytest examples`."""

from good_enough import GoodEnough
from look_ahead import LookAhead

from etude.testing import Matrix


class TestLookAheadWithGoodEnough(Matrix):
    settings = {"objective.name": LookAhead, "callbacks": [GoodEnough]}  # noqa: RUF012
