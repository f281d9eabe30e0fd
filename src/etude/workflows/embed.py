"""`embed`: vectors for each row of a file, in order."""

from pathlib import Path
from typing import Any

import numpy as np

from etude.data.clips import AUDIO, without_sound
from etude.data.columns import Asked
from etude.data.rows import Row
from etude.data.table_output import FORMATS, check_output, joined, write_table
from etude.errors import ConfigError
from etude.files import publishing_file
from etude.inference.embed import Embedding, Vectors
from etude.observer import Observer
from etude.workflows.load import load_model
from etude.workflows.predict import rows_in


def embed_file(
    name: str, file: Any, output: Path | None, asked: Asked, observer: Observer, embedding: Embedding
) -> Vectors | list[Vectors]:
    if output:
        check_output(output, (".npy", ".npz", *FORMATS))
        if embedding.pooling == "none" and output.suffix.lower() == ".npy":
            raise ConfigError(
                "Rows have unequal numbers of tokens or frames, which one array cannot hold. Write to .npz."
            )
    rows = rows_in(file, asked, observer)
    model = load_model(name, observer, headless=True)
    vectors = embedding.of(model.network, model.tokenizer, rows, asked, observer)
    if output:
        _write(output, rows, vectors, pooled=embedding.pooling != "none")
    return embedding.stacked(vectors)


def _write(path: Path, rows: list[Row], vectors: list[Vectors], pooled: bool) -> None:
    if path.suffix.lower() in FORMATS:
        pairs = zip(map(without_sound, rows), vectors, strict=True)
        write_table(path, [joined(row.fields, {"embedding": own.tolist()}) for row, own in pairs])
        return
    with publishing_file(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, np.stack(vectors))
            return
        arrays: dict[str, Any] = {
            "vectors": np.stack(vectors) if pooled else np.concatenate(vectors),
            "offsets": np.cumsum([0, *(1 if pooled else len(own) for own in vectors)]),
        }
        if rows[0].is_recording:
            arrays["files"] = [row.fields[AUDIO] for row in rows]
        np.savez(file, **arrays)
