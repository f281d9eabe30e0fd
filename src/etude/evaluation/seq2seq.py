"""The `answers` task for an encoder-decoder, which writes as its generation config says."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.data.collate import collate_rows, collate_targets
from etude.data.labelled.sources import Translation, TranslationColumns, unnest
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.evaluation.registry import EvalOptions
from etude.evaluation.result import EvalResult, ratio_with_stderr, text_metrics_with_stderr
from etude.evaluation.rows import EvalRows
from etude.model.encoder_decoder import EncoderDecoder
from etude.tasks.base import join_batches, map_by_length
from etude.tasks.seq2seq import answer_sources, choose_prefix, encode_sources, encode_targets
from etude.tasks.text_metrics import text_tallies


def evaluate_targets(
    network: EncoderDecoder, tokenizer: Tokenizer, data: str, options: EvalOptions
) -> EvalResult:
    """Score the targets that a model writes, and its loss on each row's first."""
    if options.chat:
        raise ConfigError("--chat is for a language model, and this one is an encoder-decoder.")
    table, task = EvalRows.read(data, options), network.task
    nested = list(map(unnest, table.rows))
    sources = options.text.with_default(task.text_columns, nested[0])
    columns = TranslationColumns.find(
        nested, sources, options.label.with_default(task.label_columns, nested[0])
    )
    read = list(map(columns.read, nested))
    scored, rows = table.keep_answered(read)
    prefix = options.prefix
    if prefix is None:
        config = network.hf_model.config.to_dict()
        prefix = choose_prefix(config, task, columns.source, columns.targets[0], "--prefix")
    search = {"max_new_tokens": options.max_new_tokens} | (
        {"num_beams": options.beams} if options.beams else {}
    )
    metrics = _score_references(network, tokenizer, rows, prefix)
    written = answer_sources(
        network, tokenizer, [row.source for row in rows], prefix, do_sample=False, **search
    )
    tallies = text_tallies([each.text for each in written], [row.targets for row in rows])
    metrics |= text_metrics_with_stderr(tallies)
    metrics |= {"rows": len(rows), "truncated_rows": sum(each.is_cut for each in written)}
    answers = (
        {"prediction": each.text, "correct": bool(exact), "rouge_l": float(rouge), "truncated": each.is_cut}
        for each, (exact, _), (rouge, _) in zip(
            written, tallies["exact_match"], tallies["rouge_l"], strict=True
        )
    )
    return EvalResult(metrics, predictions=table.merge_answers(scored, answers))


@torch.no_grad()
def _score_references(
    network: EncoderDecoder, tokenizer: Tokenizer, rows: Sequence[Translation], prefix: str
) -> dict[str, float]:
    sources = encode_sources(tokenizer, [row.source for row in rows], prefix, network.seq_len)
    targets = [
        each.ids for each in encode_targets(tokenizer, [row.targets[0] for row in rows], network.seq_len)
    ]

    def run(batch: list[int]) -> Tensor:
        source, own = collate_rows([sources[at] for at in batch], causal=False), [targets[at] for at in batch]
        inputs, predicted = collate_targets(source, [network.start_id], own)
        losses = network.outputs(inputs.to(network.device)).loss(predicted.to(network.device)).each
        return torch.stack([part.sum() for part in losses.split(list(map(len, own)))])

    lengths = [len(source.ids) + len(target) for source, target in zip(sources, targets, strict=True)]
    nats = join_batches(map_by_length(run, lengths, network.device)).double().numpy()
    return ratio_with_stderr("loss", nats, np.array(list(map(len, targets))))
