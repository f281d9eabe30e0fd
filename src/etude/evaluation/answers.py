"""The `answers` task: a model answers each row by greedy decoding, and is scored against the references."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from operator import contains
from typing import NamedTuple

import numpy as np

from etude.data.chat.answers import AnswerEncoder
from etude.data.chat.encode import TokenSequence
from etude.data.chat.prompt_format import PromptFormat
from etude.data.chat.references import Question, ReferenceColumns
from etude.data.chat.replies import Reply, ReplyDecoder, normalize_calls
from etude.data.io.rows import Row, naming_place
from etude.data.text.masking import TokenRow
from etude.errors import ConfigError, DataError
from etude.evaluation.likelihood import KeyedRow, score_token_rows
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, mean_with_stderr, ratio_with_stderr, text_metrics_with_stderr
from etude.evaluation.rows import EvalRows
from etude.evaluation.seq2seq import evaluate_targets
from etude.inference.batching import generate_on_replicas
from etude.inference.generate import Sampling, find_plain_texts
from etude.inference.model import Model
from etude.inference.sampling import TokenSampler
from etude.inference.sequences import Continuation, Filling, Generated
from etude.tasks.numbers import are_mostly_numbers, final_number, stated_number
from etude.tasks.text_metrics import text_tallies
from etude.utils.logging import logger, report_progress

# By default an answer may be twice as long as the longest reference. All rows have one limit, since a
# row's own would tell the model how long its answer should be.
_ROOM, _LEAST_NEW_TOKENS = 2, 32
_WARNING_FRACTION = 0.01  # of the answers, that reach the limit


class _Encoded(NamedTuple):
    """A row in the model's tokens."""

    row: Row
    question: Question
    prompt: list[int]
    stop_ids: set[int]
    sequences: list[TokenSequence]  # as `instruct` learns them, however long
    references: list[str]  # without their reasoning
    longest: int  # the most tokens that a reference takes, with its reasoning and its end
    decoder: ReplyDecoder

    def read_reply(self, tokens: Sequence[int]) -> Reply:
        """Return what the model wrote, in the form that the references have."""
        reply = self.decoder.decode(tokens)
        calls = any("tool_calls" in message for message in self.question.references)
        return reply._replace(answer=normalize_calls(reply.answer)) if calls else reply


def evaluate_answers(model: Model, data: str, options: EvalOptions) -> EvalResult:
    """Score the answers that a model generates, and its loss on the references."""
    if model.text_to_text_model:
        if options.pattern is not None:
            raise ConfigError(f"{model.source} is an encoder-decoder, which takes --prefix and no --pattern.")
        return evaluate_targets(model.text_to_text_model, model.tokenizer, data, options)
    if options.beams not in (None, 1) or options.prefix is not None:
        raise ConfigError(f"--beams and --prefix are for an encoder-decoder, which {model.source} is not.")
    network, table = model.language_model, EvalRows.read(data, options)
    prompt_format = PromptFormat.of(model.tokenizer).overridden(options.pattern, None)
    columns = ReferenceColumns.find(table.rows, options.text, options.label, prompt_format)
    scored, questions = table.keep_answered([columns.question(table.rows[index]) for index in table.scored])
    rows = _encode_rows(model, [table.rows[at] for at in scored], questions, options.chat)
    longest = max(row.longest for row in rows)
    limit = options.max_new_tokens or max(_LEAST_NEW_TOKENS, _ROOM * longest)
    started = [_start_answer(model, row, limit) for row in rows]

    metrics, cut_rows = _score_references(model, rows)
    if not math.isfinite(metrics.get("loss", 0)):  # generation would raise, and so end a run that scores it
        logger.warning("The loss is not finite, so no answers are generated.")
        return EvalResult(metrics | {"rows": len(rows)})
    groups, greedy = [[row] for row in started], TokenSampler(temperature=0)
    written = [tokens for (tokens,) in generate_on_replicas(network, groups, greedy, "Answering")]
    replies = [row.read_reply(tokens) for row, tokens in zip(rows, written, strict=True)]
    truncated = [tokens[-1] not in row.stop_ids for row, tokens in zip(rows, written, strict=True)]
    _warn_of_truncation(sum(truncated), len(rows), limit, longest)

    tallies = text_tallies([reply.answer for reply in replies], [row.references for row in rows])
    metrics |= text_metrics_with_stderr(tallies)
    if are_mostly_numbers([row.references[0] for row in rows]):
        found = (final_number(reply.answer) for reply in replies)
        right = ({*map(stated_number, row.references)} - {None} for row in rows)
        metrics |= mean_with_stderr("number_accuracy", list(map(contains, right, found)))
    metrics |= {"rows": len(rows), "max_new_tokens": limit, "truncated_rows": sum(truncated)}
    metrics |= {"cut_rows": cut_rows} if cut_rows else {}
    reasons = any(reply.reasoning for reply in replies)
    answers = (
        {"prediction": reply.answer}
        | ({"reasoning": reply.reasoning} if reasons else {})
        | {"correct": bool(tallies["exact_match"][at, 0]), "rouge_l": float(tallies["rouge_l"][at, 0])}
        | {"truncated": truncated[at]}
        for at, reply in enumerate(replies)
    )
    return EvalResult(metrics, predictions=table.merge_answers(scored, answers))


def _encode_rows(
    model: Model, rows: Sequence[Row], questions: Sequence[Question], chat: bool | None
) -> list[_Encoded]:
    """Encode the rows, each with the chat template if `generate` would use it."""
    tokenizer, marks = model.tokenizer, model.marks

    @cache
    def codec(chats: bool) -> tuple[AnswerEncoder, ReplyDecoder]:
        encoder = AnswerEncoder(tokenizer, chats, infills=marks is not None)
        return encoder, ReplyDecoder(tokenizer, encoder)

    def encode(row: Row, question: Question, chats: bool) -> _Encoded:
        if chats and (marks or chat is False):
            cause = "an infilling model has none" if marks else "--no-chat rules that out"
            raise DataError(f"the row needs a chat template, and {cause}")
        encoder, decoder = codec(chats)
        prompt = encoder.prompt(question.prompt)
        others = map(question.prompt.as_prompt().then, question.references[1:])
        learned = [encoder.encode(each, sys.maxsize).sequences for each in (question.conversation, *others)]
        answers = [sequences[-1].ids[len(prompt) :] for sequences in learned]
        references = [
            # Only the template knows how a call is written.
            normalize_calls(decoder.decode(tokens).answer)
            if "tool_calls" in message
            else decoder.split(message["content"]).answer
            for message, tokens in zip(question.references, answers, strict=True)
        ]
        stop_ids = {*encoder.stop_ids, tokenizer.end_id, *([marks.span_end] if marks else [])}
        longest = max(map(len, answers))
        return _Encoded(row, question, prompt, stop_ids, learned[0], references, longest, decoder)

    encoded = []
    texts = find_plain_texts(tokenizer, [question.prompt for question in questions], Sampling(chat=chat))
    for row, question, text in zip(rows, questions, texts, strict=True):
        with naming_place(row.place):
            encoded.append(encode(row, question, chats=text is None))
        report_progress("Checking rows", len(encoded), len(rows))
    return encoded


def _start_answer(model: Model, row: _Encoded, limit: int) -> Generated:
    random = np.random.default_rng(0)  # which greedy decoding does not heed
    answer = Continuation(list(row.prompt), len(row.prompt), random, model.tokenizer, row.stop_ids, (), limit)
    if not model.network.fills_blanks:
        return answer
    with naming_place(row.row.place):
        return Filling(row.question.prompt.text, answer, model.network.architecture.context)


def _score_references(model: Model, rows: Sequence[_Encoded]) -> tuple[dict[str, float], int]:
    """Return the loss as `instruct` computes it, and the number of rows that exceed the context."""
    context, marks = model.network.architecture.context, model.marks
    limit, pieces = context if marks else context + 1, []
    for index, row in enumerate(rows):
        for ids, scored in ((ids[:limit], scored[:limit]) for ids, scored in row.sequences):
            if any(scored):
                first, tokens = scored.index(True), np.array(ids)
                own = TokenRow(tokens[:-1], tokens[first:])
                own = marks.build_continuation(ids, len(ids) - first) if marks else own
                pieces.append(KeyedRow((index, scored[first:]), own, 0))
    nats, counts = np.zeros(len(rows)), np.zeros(len(rows))
    scores = score_token_rows(model.language_model, [pieces])
    for done, ((index, scored), losses, _) in enumerate(scores, start=1):
        nats[index] += losses[scored].sum(dtype=np.float64)  # between two answers lies a user's message
        counts[index] += sum(scored)
        report_progress("Scoring", done, len(pieces))
    cut_rows = sum(any(len(ids) > limit for ids, _ in row.sequences) for row in rows)
    if cut_rows:
        logger.warning(
            f"{cut_rows:,} of {len(rows):,} row(s) are longer than the model's context of {context:,} "
            "tokens. The loss leaves out what lies beyond it, and the model may answer without their start."
        )
    return ratio_with_stderr("loss", nats, counts) if pieces else {}, cut_rows


def _warn_of_truncation(truncated: int, rows: int, limit: int, longest: int) -> None:
    if truncated >= _WARNING_FRACTION * rows or (truncated and limit < longest):
        logger.warning(
            f"{truncated:,} of {rows:,} answer(s) had not ended after {limit:,} tokens, and were scored as "
            f"far as they had come. The longest reference has {longest:,}. Raise --max-new-tokens if the "
            "model reasons or explains at length; one that is not tuned to answer may never stop."
        )
