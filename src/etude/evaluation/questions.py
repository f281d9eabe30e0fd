"""The `qa` task: SQuAD's exact match and F1 of the spans that a model points at."""

from etude.data.labelled.questions import QuestionColumns
from etude.errors import ModelError
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.model.config import QA
from etude.model.heads import TaskNetwork
from etude.tasks.questions import answer_questions, score_answer
from etude.utils.logging import logger


def evaluate_qa(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Score a model's answers. If some questions have none, each kind also gets scores of its own."""
    network = model.network
    if not (isinstance(network, TaskNetwork) and network.kind == QA):
        raise ModelError(
            f"{model.source} is a {network.kind} model, and points at no answers. `etude train qa` makes one "
            "that does, and the task `answers` scores one that writes them."
        )
    table, task = EvalRows.read(data, options), network.task
    texts = options.text.with_default(task.text_columns, table.rows[0])
    labels = options.label.with_default(task.label_columns, table.rows[0])
    read = list(map(QuestionColumns.find(table.rows, texts, labels).read, table.rows))
    scored, questions = table.keep_answered(read)
    has_answer = [bool(question.references) for question in questions]
    # A model from elsewhere does not say whether it learned to abstain, so the questions decide.
    abstains = task.abstains if task.label_columns else not all(own.references for own in filter(None, read))
    if not (abstains or all(has_answer)):
        logger.warning(
            f"{has_answer.count(False):,} question(s) have no answer, and the model always gives one"
        )
    answers = answer_questions(network, model.tokenizer, questions, abstains)
    scores = [score_answer(answer["prediction"], own) for answer, own in zip(answers, questions, strict=True)]
    exact, f1 = zip(*scores, strict=True)
    metrics = mean_with_stderr("exact_match", exact) | mean_with_stderr("f1", f1)
    if any(has_answer) and not all(has_answer):
        for name, kind in (("answerable_f1", True), ("unanswerable_accuracy", False)):
            metrics |= mean_with_stderr(
                name, [own for own, has in zip(f1, has_answer, strict=True) if has == kind]
            )
    judged = (
        answer | {"correct": bool(own[0]), "f1": own[1]} for answer, own in zip(answers, scores, strict=True)
    )
    return EvalResult(metrics | {"rows": len(scored)}, predictions=table.merge_answers(scored, judged))
