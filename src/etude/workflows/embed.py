"""`etude embed`: vectors for each row of a file, in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from etude.assembly.load_model import load_model
from etude.config.arguments import Columns
from etude.data.audio.clips import AUDIO, without_audio_bytes
from etude.data.io import writers
from etude.data.io.columns import choose_input_column
from etude.data.io.rows import Row
from etude.errors import ConfigError
from etude.evaluation.rows import count_unknown_inputs
from etude.hf.import_model import HubFormatModel
from etude.inference.embed import EmbedOptions, Vectors
from etude.inference.model import Model
from etude.inference.sentence_transformers import find_body_folder
from etude.tasks.base import run_pipeline, sample_rows
from etude.utils.files import expand_user
from etude.workflows.predict import InputRows


def embed_file(
    name: str,
    file: Any,
    output: Path | None,
    text_column: Columns,
    audio_column: str | None,
    options: EmbedOptions,
    encoding: str | None,
    quantize: str | None,
    precision: str,
    on_result: Callable[[Vectors], None] | None = None,
) -> None:
    """Write each row's vectors to `output`, and pass them to `on_result`, a chunk of the rows at a time."""
    columns = choose_input_column(text_column, audio_column)
    if output:
        writers.check_output(output, (*writers.ARRAY_FORMATS, *writers.TABLE_FORMATS))
        if options.pooling == "none" and output.suffix.lower() == ".npy":
            raise ConfigError(
                "Rows have unequal numbers of tokens or frames, which one array cannot hold. Write to .npz."
            )
    rows = InputRows(file, columns, encoding)
    model = _load_body(name, quantize, precision)
    embedder = model.embedder(sample_rows(rows), columns, options)

    def results() -> Iterator[tuple[Row, Vectors]]:
        for row, vectors in run_pipeline(embedder, rows):
            if on_result:
                on_result(vectors)
            yield row, vectors

    with count_unknown_inputs(model):
        if not output:
            for _ in results():
                pass
        elif output.suffix.lower() in writers.ARRAY_FORMATS:
            _write_arrays(output, results(), pooled=options.pooling != "none")
        else:
            writers.write_table(output, (_with_embedding(*result) for result in results()))


def _load_body(name: str, quantize: str | None, precision: str) -> Model:
    """Load a model without its head. An early sentence-transformers model keeps it in a subfolder."""
    folder = expand_user(name)
    find = HubFormatModel(str(folder)).companion_file
    inner = find_body_folder(find, name) if folder.is_dir() else None
    model = load_model(
        str(folder / inner) if inner else name, headless=True, quantize=quantize, precision=precision
    )
    return replace(model, companion_file=find) if inner else model


def _with_embedding(row: Row, vectors: Vectors) -> dict[str, Any]:
    values = None if np.isnan(vectors).all() else vectors.tolist()
    return writers.merge_fields(without_audio_bytes(row).fields, {"embedding": values})


def _write_arrays(path: Path, results: Iterable[tuple[Row, Vectors]], pooled: bool) -> None:
    extras: dict[str, list[str]] = {}

    def blocks() -> Iterator[Vectors]:
        for row, vectors in results:
            if row.is_recording:
                extras.setdefault("files", []).append(row.fields[AUDIO])
            yield vectors[None] if pooled else vectors

    writers.write_arrays(path, blocks(), extras)
