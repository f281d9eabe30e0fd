"""The `tag` task: how well a model finds the entities or the tags of a text's words."""

from etude.data.labelled.conll import OUTSIDE, Entity, entity_type
from etude.data.labelled.labels import (
    normalize_label,
)
from etude.errors import ModelError
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, bootstrap_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.model.config import TAGGING
from etude.model.heads import TaskNetwork
from etude.tasks.metrics import (
    class_details,
    micro_f1,
    stack_tallies,
)
from etude.tasks.tagging import (
    TagColumns,
    entity_metrics,
    entity_tallies,
    read_tagged,
    tag_answers,
)
from etude.utils.logging import logger


def evaluate_tag(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `tag` task: F1 over the entities, with its standard error over the rows."""
    network = model.network
    if not (isinstance(network, TaskNetwork) and network.kind == TAGGING):
        raise ModelError(f"{model.source} is a {network.kind} model, and does not tag words.")
    task = network.task
    numbered = options.label._replace(columns=options.label_column or task.label_columns)
    table = EvalRows.read(data, options, lambda path, code: read_tagged(path, numbered, options.text, code))
    text = options.text.with_default(task.text_columns, table.rows[0])
    label = options.label.with_default(task.label_columns, table.rows[0])
    columns = TagColumns.find(table.rows, text, label, task.tag_names)
    known = {entity_type(label) for label in task.labels} - {OUTSIDE}
    spellings = {spell(name): name for spell in (normalize_label, str) for name in sorted(known)}

    def respell(span: Entity) -> Entity:
        """Spell an entity's type as the model does, if they differ only in case."""
        label = span.label
        return span._replace(label=spellings.get(label) or spellings.get(normalize_label(label), label))

    rows = [columns.read_row(table.rows[index]) for index in table.scored]
    rows = [row._replace(spans=list(map(respell, row.spans))) for row in rows]
    types = sorted(known | {span.label for row in rows for span in row.spans})
    if unknown := [name for name in types if name not in known]:
        logger.warning(f"the model has no tag for {', '.join(unknown[:10])}, so it misses all of those")
    answers = tag_answers(network, model.tokenizer, rows)
    by_row = [
        entity_tallies(row, text.words, answer["predicted_tags"], types)
        for row, (text, answer) in zip(rows, answers, strict=True)
    ]
    each = stack_tallies(by_row)
    totals = {name: tallies.sum(dim=0) for name, tallies in each.items()}
    error = bootstrap_stderr("f1", each["counts"].sum(dim=1, keepdim=True).numpy(), micro_f1)
    kept = [answer if columns.has_words else {"prediction": answer["prediction"]} for _, answer in answers]
    metrics = entity_metrics(totals) | error | {"rows": len(rows)}
    return EvalResult(metrics, class_details(totals, types), table.merge_answers(table.scored, kept))
