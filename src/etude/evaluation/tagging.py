"""Scoring a tagger."""

from collections.abc import Mapping

from etude.data.labels import folded
from etude.data.spans import OUTSIDE, type_of
from etude.data.tagged import TagColumns, Tagged, read_tagged
from etude.errors import ModelError
from etude.evaluation.classes import class_details, micro_f1
from etude.evaluation.entities import by_row, entity_figures, entity_tallies
from etude.evaluation.findings import Findings, resampled_error
from etude.evaluation.options import Options
from etude.evaluation.sheet import Sheet
from etude.inference.label import tag_answers
from etude.inference.model import Model
from etude.model.labellers import Labeller
from etude.model.task import TAGGING
from etude.observer import Observer


def tag(model: Model, data: str, options: Options, observer: Observer) -> Findings:
    network = model.network
    if not (isinstance(network, Labeller) and network.kind == TAGGING):
        raise ModelError(f"{model.source} is a {network.kind} model, and does not tag words.")
    task = network.task
    numbered = options.label._replace(columns=options.label_column or task.label_columns)
    sheet = Sheet.read(
        data, options, observer, lambda path, encoding: read_tagged(path, numbered, options.text, encoding)
    )
    text = options.text.or_else(task.text_columns, sheet.rows[0])
    label = options.label.or_else(task.label_columns, sheet.rows[0])
    columns = TagColumns.find(sheet.rows, text, label, task.tag_names)
    known = {type_of(label) for label in task.labels} - {OUTSIDE}
    spellings = {spell(name): name for spell in (folded, str) for name in sorted(known)}
    rows = [_respelled(columns.tagged(sheet.rows[index]), spellings) for index in sheet.scored]
    types = sorted(known | {span.label for row in rows for span in row.spans})
    if unknown := [name for name in types if name not in known]:
        observer.warn(f"the model has no tag for {', '.join(unknown[:10])}, so it misses all of those")
    answers = tag_answers(network, model.tokenizer, rows, observer)
    each = by_row(
        [
            entity_tallies(row, text.words, answer["predicted_tags"], types)
            for row, (text, answer) in zip(rows, answers, strict=True)
        ]
    )
    totals = {name: tallies.sum(dim=0) for name, tallies in each.items()}
    error = resampled_error("f1", each["counts"].sum(dim=1, keepdim=True).numpy(), micro_f1)
    kept = [answer if columns.of_words else {"prediction": answer["prediction"]} for _, answer in answers]
    figures = entity_figures(totals) | error | {"rows": len(rows)}
    return Findings(figures, class_details(totals, types), sheet.beside(sheet.scored, kept))


def _respelled(row: Tagged, spellings: Mapping[str, str]) -> Tagged:
    """With its entities' types as the model spells them, where they differ only in case."""
    names = [spellings.get(span.label) or spellings.get(folded(span.label), span.label) for span in row.spans]
    spans = [span._replace(label=name) for span, name in zip(row.spans, names, strict=True)]
    return row._replace(spans=spans)
