"""The layout of an encoder's rows."""

from collections.abc import Sequence

import numpy as np

from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer
from etude.model.layout import Layout


def rows_layout(rows: Sequence[Ids], tokenizer: Tokenizer, isolated: bool) -> Layout:
    """If `isolated`, what follows a separator starts afresh. Text never encodes to a separator."""
    separators = np.concatenate(rows) == tokenizer.end_id
    opens = np.append(False, separators[:-1] & ~separators[1:])
    return Layout.of([len(row) for row in rows], causal=False, opens=opens if isolated else None)
