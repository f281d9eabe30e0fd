"""`predict`: an answer for each row of a file, in order."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etude.data.clips import without_sound
from etude.data.columns import Asked
from etude.data.table_output import check_output, joined, write_table
from etude.evaluation.unknown_tokens import unknown_in_inputs
from etude.inference.streaming import results_for, sample_of
from etude.observer import Observer
from etude.workflows.input_rows import InputRows
from etude.workflows.load import load_model

Result = dict[str, Any]


def predict(
    name: str,
    file: Any,
    output: Path | None,
    text: Asked,
    choices: Asked,
    encoding: str | None,
    observer: Observer,
    take: Callable[[Result], None] | None = None,
) -> None:
    """Write each row, with its own fields and the model's answer, to `output`; and hand it to `take`.

    No more than a chunk of the rows is in memory at a time.
    """
    if output:
        check_output(output)
    rows = InputRows(file, text, observer, encoding)
    model = load_model(name, observer)
    predictor = model.predictor(sample_of(rows), text, choices)

    def results() -> Iterator[Result]:
        warned = False
        for row, answer in results_for(predictor, rows, observer):
            if not warned and (shared := [field for field in answer if field in row.fields]):
                observer.warn(f"the input's own {shared[0]!r} is kept as 'input_{shared[0]}'")
                warned = True
            result = joined(without_sound(row).fields, answer)
            if take:
                take(result)
            yield result

    with unknown_in_inputs(model, observer):
        if output:
            write_table(output, results())
        else:
            for _ in results():
                pass
