"""`predict`: an answer for each row of a file, in order."""

import json
from pathlib import Path
from typing import Any

from etude.data.text_files import is_json_lines, open_text, read_rows
from etude.errors import InputError
from etude.files import shown, write_text
from etude.inference.fill import fill_masks
from etude.observer import Observer
from etude.workflows.load import load_model


def predict(
    name: str, path: Path, output: Path | None, text_column: str, observer: Observer
) -> list[dict[str, Any]]:
    """Each row keeps its fields. A line of plain text is a row with one."""
    if output and (output.suffix.lower() not in (".jsonl", ".ndjson") or not output.parent.is_dir()):
        raise InputError(
            f"Cannot write {shown(output)}: the output is a .jsonl file, in a folder that exists."
        )
    if output and output.exists():
        raise InputError(f"{shown(output)} exists already. Give the output a new name.")
    if is_json_lines(path):
        rows = [(row.line, row.fields, row.text(text_column, "--text-column")) for row in read_rows(path)]
    else:
        with open_text(path) as file:
            lines = [line.removesuffix("\n") for line in file]
        rows = [(number, {text_column: line}, line) for number, line in enumerate(lines, start=1)]
    model = load_model(name, observer)
    places = [f"{path}, line {number}" for number, _, _ in rows]
    results = []
    answers = fill_masks(model.masked_model, model.tokenizer, [text for _, _, text in rows], places)
    for (_, fields, _), answer in zip(rows, answers, strict=True):
        results.append(fields | answer)
        observer.working("Predicting", len(results), len(rows))
    if unmasked := sum(not result["masks"] for result in results):
        observer.warn(f"{unmasked} row(s) have no [MASK], and are returned as they are")
    if output:
        write_text(output, "".join(json.dumps(result) + "\n" for result in results))
    return results
