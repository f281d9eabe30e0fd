"""The tests that every built-in objective passes, for an objective or a callback of your own.

It needs pytest. Only `Matrix` and `LAYOUTS` are public.
"""

import pytest

pytest.register_assert_rewrite(*(f"etude.testing.{name}" for name in ("comparing", "layouts", "matrix")))

from etude.testing.layouts import LAYOUTS  # noqa: E402
from etude.testing.matrix import Matrix  # noqa: E402

__all__ = ["LAYOUTS", "Matrix"]
