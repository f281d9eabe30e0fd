"""`embed`: vectors for each row of a file, in order."""

from pathlib import Path
from typing import Any

import numpy as np

from etude.data.columns import Asked, text_columns
from etude.data.rows import Row
from etude.data.table_output import FORMATS, check_output, joined, write_table
from etude.errors import InputError
from etude.files import publishing_file
from etude.inference.embed import Vectors, check_pooling, embed
from etude.inference.model import stacked
from etude.observer import Observer
from etude.workflows.load import load_model
from etude.workflows.predict import rows_in


def embed_file(
    name: str, path: Path, output: Path | None, text: Asked, observer: Observer, pooling: str, **options: Any
) -> Vectors | list[Vectors]:
    check_pooling(pooling)
    if output:
        check_output(output, (".npy", ".npz", *FORMATS))
        if pooling == "none" and output.suffix.lower() == ".npy":
            raise InputError(
                "Rows have unequal numbers of tokens, which one array cannot hold. Write to .npz."
            )
    rows = rows_in(path, text)
    columns = text_columns(rows, text)
    texts = [[row.text(column, text.key) for column in columns] for row in rows]
    model = load_model(name, observer, headless=True)
    vectors = embed(model.network, model.tokenizer, texts, observer, pooling=pooling, **options)
    if output:
        _write(output, rows, vectors)
    return stacked(vectors)


def _write(path: Path, rows: list[Row], vectors: list[Vectors]) -> None:
    if path.suffix.lower() in FORMATS:
        pairs = zip(rows, vectors, strict=True)
        write_table(path, [joined(row.fields, {"embedding": own.tolist()}) for row, own in pairs])
        return
    with publishing_file(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, np.stack(vectors))
        else:
            offsets = np.cumsum([0, *(len(own) if own.ndim == 2 else 1 for own in vectors)])
            np.savez(file, vectors=np.vstack(vectors), offsets=offsets)
