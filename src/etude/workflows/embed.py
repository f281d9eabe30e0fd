"""`embed`: vectors for each row of a file, in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from etude.data import array_output, table_output
from etude.data.clips import AUDIO, without_sound
from etude.data.columns import Asked
from etude.data.rows import Row
from etude.errors import ConfigError
from etude.evaluation.unknown_tokens import unknown_in_inputs
from etude.files import expanded
from etude.hub.saved import HubFormatModel
from etude.inference.embed import Embedding, Vectors
from etude.inference.model import Model
from etude.inference.sentence_modules import body_folder
from etude.inference.streaming import results_for, sample_of
from etude.observer import Observer
from etude.workflows.input_rows import InputRows
from etude.workflows.load import load_model


def embed_file(
    name: str,
    file: Any,
    output: Path | None,
    asked: Asked,
    embedding: Embedding,
    encoding: str | None,
    observer: Observer,
    take: Callable[[Vectors], None] | None = None,
) -> None:
    """Write each row's vectors to `output`, and hand them to `take`.

    No more than a chunk of the rows is in memory at a time.
    """
    if output:
        table_output.check_output(output, (*array_output.FORMATS, *table_output.FORMATS))
        if embedding.pooling == "none" and output.suffix.lower() == ".npy":
            raise ConfigError(
                "Rows have unequal numbers of tokens or frames, which one array cannot hold. Write to .npz."
            )
    rows = InputRows(file, asked, observer, encoding)
    model = _load_body(name, observer)
    embedder = model.embedder(sample_of(rows), asked, embedding)

    def results() -> Iterator[tuple[Row, Vectors]]:
        for row, vectors in results_for(embedder, rows, observer):
            if take:
                take(vectors)
            yield row, vectors

    with unknown_in_inputs(model, observer):
        if not output:
            for _ in results():
                pass
        elif output.suffix.lower() in array_output.FORMATS:
            _write_arrays(output, results(), pooled=embedding.pooling != "none")
        else:
            table_output.write_table(output, (_with_embedding(*result) for result in results()))


def _load_body(name: str, observer: Observer) -> Model:
    """An early sentence-transformers model keeps its transformer in a folder within its own."""
    folder = expanded(name)
    find = HubFormatModel(str(folder)).companion_file
    if folder.is_dir() and (inner := body_folder(find, name)):
        return replace(load_model(str(folder / inner), observer, headless=True), companion_file=find)
    return load_model(name, observer, headless=True)


def _with_embedding(row: Row, vectors: Vectors) -> dict[str, Any]:
    values = None if np.isnan(vectors).all() else vectors.tolist()
    return table_output.joined(without_sound(row).fields, {"embedding": values})


def _write_arrays(path: Path, results: Iterable[tuple[Row, Vectors]], pooled: bool) -> None:
    extras: dict[str, list[str]] = {}

    def blocks() -> Iterator[Vectors]:
        for row, vectors in results:
            if row.is_recording:
                extras.setdefault("files", []).append(row.fields[AUDIO])
            yield vectors[None] if pooled else vectors

    array_output.write_arrays(path, blocks(), extras)
