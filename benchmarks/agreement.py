"""How far two sides' outputs agree, so that a fast wrong answer shows. Each function takes their folders."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.job import EXPORT, RESULTS, TOKENS, VECTORS
from benchmarks.rows import read_rows

_GPT2_END_ID = 50256


def texts(ours: Path, theirs: Path) -> str:
    return f"{_count_equal(ours, theirs, 'text')} texts equal"


def labels(ours: Path, theirs: Path) -> str:
    return f"{_count_equal(ours, theirs, 'prediction')} labels equal"


def vectors(ours: Path, theirs: Path) -> str:
    return (
        f"vectors differ by at most {np.abs(np.load(ours / VECTORS) - np.load(theirs / VECTORS)).max():.1e}"
    )


def losses(ours: Path, theirs: Path) -> str:
    own, other = (json.loads((out / RESULTS).read_bytes())["loss"] for out in (ours, theirs))
    return f"loss {own:.5f} against {other:.5f}"


def token_ids(ours: Path, theirs: Path) -> str:
    """Compare the documents in any order, since Etude keeps the held-out ones in a store of their own."""
    own, other = _count_documents(ours), _count_documents(theirs)
    return f"{(own & other).total():,} of {max(own.total(), other.total()):,} documents' token ids equal"


def weights(ours: Path, theirs: Path) -> str:
    from safetensors.torch import load_file

    own, other = (load_file(out / EXPORT / "model.safetensors") for out in (ours, theirs))
    if own.keys() != other.keys():
        return f"only one has {min(own.keys() ^ other.keys())}"
    differences = [float((own[name] - other[name]).abs().max()) for name in own]
    return f"weights differ by at most {np.max(differences):.1e}"


def _count_documents(cache: Path) -> Counter[bytes]:
    """Read the token ids that `datasets` wrote, or else Etude's, which have an end token after a document."""
    if (cache / TOKENS).exists():
        import pyarrow

        documents = pyarrow.ipc.open_stream(cache / TOKENS).read_all()["input_ids"].to_numpy()
    else:
        ids = np.concatenate(
            [np.fromfile(index.with_suffix(".bin"), np.uint16) for index in cache.rglob("*.idx")]
        )
        documents = [
            each[:-1] for each in np.split(ids, np.flatnonzero(ids == _GPT2_END_ID) + 1) if len(each)
        ]
    return Counter(each.astype(np.uint16).tobytes() for each in documents)


def _count_equal(ours: Path, theirs: Path, column: str) -> str:
    own, other = ([row[column] for row in read_rows(out / RESULTS)] for out in (ours, theirs))
    return f"{sum(a == b for a, b in zip(own, other, strict=True)):,} of {len(own):,}"
