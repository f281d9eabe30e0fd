"""An encoder's rows, and their layout."""

from collections.abc import Sequence

import numpy as np

from etude.data.packing import Passage
from etude.data.pairs import single_row
from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer
from etude.model.layout import Layout
from etude.objectives.setup import Setup


def encoder_rows(passages: Sequence[Passage], setup: Setup) -> tuple[list[Ids], Layout]:
    tokenizer, isolated = setup.corpus.tokenizer, bool(setup.config.data.isolate_documents)
    rows = [single_row(passage, tokenizer, isolated).tokens for passage in passages]
    return rows, rows_layout(rows, tokenizer, isolated)


def rows_layout(rows: Sequence[Ids], tokenizer: Tokenizer, isolated: bool) -> Layout:
    """If `isolated`, what follows a separator starts afresh. Text never encodes to a separator."""
    separators = np.concatenate(rows) == tokenizer.end_id
    opens = np.append(False, separators[:-1] & ~separators[1:])
    return Layout.of([len(row) for row in rows], causal=False, opens=opens if isolated else None)
