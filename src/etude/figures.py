"""Which way a figure gets better, as far as its name tells."""

import re

_GAINS = re.compile("(accuracy|f1|precision|recall|auc)$|^(pearson|r2)$")
_COSTS = re.compile("loss|perplexity|bits_per|rmse|mae")


def less_is_better(key: str) -> bool | None:
    name = key.rpartition("/")[2]  # after its split or source
    if _GAINS.search(name):
        return False
    return True if _COSTS.search(name) else None
