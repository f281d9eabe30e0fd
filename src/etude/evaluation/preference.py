"""The `preference` task: how often a reward model scores the chosen answer above the rejected one."""

from etude.data.chat.preferences import UNUSABLE
from etude.data.chat.template import TUNED_ON_CHAT
from etude.errors import DataError, ModelError
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr
from etude.evaluation.rows import EvalRows
from etude.inference.model import Model
from etude.tasks.reward import PairScorer, check_reward_model, count_wins, longer_answer_wins
from etude.utils.logging import logger


def evaluate_preference(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Run the `preference` task, with the accuracy of preferring the longer answer beside the model's."""
    try:
        check_reward_model(model.network, model.source)
    except ModelError as error:
        if model.network.kind != "causal":
            raise
        raise ModelError(f"{error} A dpo run scores its own model, on the pairs of its data.test.") from None
    table = EvalRows.read(data, options)
    scorer = PairScorer(model.network, model.tokenizer, table.rows, options.text, options.label, options.chat)
    records = {index: record for index in table.scored if (record := scorer.read(table.rows[index]))}
    if not records:
        raise DataError(f"Every row of {data} has {UNUSABLE}.")
    if len(records) < len(table.scored):
        logger.warning(f"left out {len(table.scored) - len(records):,} row(s) with {UNUSABLE}")
    is_guess = options.chat is None and TUNED_ON_CHAT not in model.tokenizer.settings
    if scorer.chats and is_guess and all(each.conversation.plain for each in records.values()):
        logger.info("Writing the rows with the model's chat template; --no-chat joins prompt and answer")
    scores = scorer.score([(table.rows[index], record) for index, record in records.items()])
    margins = [pair.chosen - pair.rejected for pair in scores]
    metrics = {
        **mean_with_stderr("accuracy", list(map(count_wins, margins))),
        **mean_with_stderr("longer_wins", list(map(longer_answer_wins, records.values()))),
        **mean_with_stderr("margin", margins),
        "rows": len(scores),
        "ties": margins.count(0),
        "truncated_rows": sum(pair.truncated for pair in scores),
    }
    return EvalResult(
        metrics, predictions=table.merge_answers(list(records), (pair.answer() for pair in scores))
    )
