"""Text to text: an encoder-decoder writes a target for each source, such as its translation or summary."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.data.collate import collate_rows
from etude.data.io.rows import Row, match_name
from etude.data.labelled.sources import SUMMARIES, TranslationDatasetBuilder, find_source_column, unnest
from etude.data.text.encode import EncodedText, encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.model.config import ENCODER_DECODER, SEQ2SEQ, TaskConfig
from etude.model.encoder_decoder import EncoderDecoder
from etude.tasks.base import (
    NO_TEXT,
    Answer,
    Pipeline,
    TableSample,
    Task,
    check_each_row,
    check_header,
    in_row_order,
    map_by_length,
    warn_of_count,
)
from etude.tasks.text_metrics import text_metric
from etude.utils.logging import logger

TEXT_METRICS = ("exact_match", "rouge_l", "bleu", "chrf")
_USUAL_NEW_TOKENS = 256  # for a model that names no limit, where `transformers` would stop after 20
_TOKENS_PER_BEAM = 16  # that a beam counts as in a batch, for its cache and its logits
_LANGUAGE_CODE = re.compile(r">>\w+<<")
_USAGE = """prefix = getattr(model.config, "etude_task", {}).get("prefix", "")
written = model.generate(**tokenizer(prefix + "The station is past the bridge.", return_tensors="pt"))
print(tokenizer.decode(written[0], skip_special_tokens=True))"""


class Written(NamedTuple):
    """What a model wrote for one source."""

    text: str
    is_cut: bool  # whether it reached the limit before its end


def choose_prefix(
    config: Mapping[str, Any], saved: TaskConfig | None, source: str, target: str, key: str
) -> str:
    """Return the prefix that a model was tuned with, or else the one that T5 lists for such columns."""
    if saved and saved.text_columns:  # which only Etude records
        return saved.prefix
    task = "summarization" if match_name(SUMMARIES, target) else f"translation_{source}_to_{target}".lower()
    listed = config.get("task_specific_params")
    prefixes = {
        name: str(own.get("prefix") or "")
        for name, own in (listed.items() if isinstance(listed, Mapping) else ())
        if isinstance(own, Mapping)
    }
    by_name = f"translate {source} to {target}: ".lower()  # for columns such as English and German
    prefix = prefixes.get(task) or next((each for each in prefixes.values() if each.lower() == by_name), "")
    if prefix:
        logger.info(f"Putting {prefix!r} before each source; {key} chooses another")
    return prefix


def encode_sources(
    tokenizer: Tokenizer, sources: Sequence[str], prefix: str, seq_len: int
) -> list[EncodedText]:
    """Encode the sources, each after the prefix unless it begins with that already."""
    rows = []
    for text in (each if each.startswith(prefix) else prefix + each for each in sources):
        code = _LANGUAGE_CODE.match(text) if tokenizer.sentencepiece else None  # Marian's names the target's
        if code:
            rows.append([f"{code[0]} {tokenizer.cut('source', text[code.end() :])}"])
        else:
            rows.append([tokenizer.cut("source", text)])
    return encode_texts(tokenizer.reading_special_tokens, rows, seq_len)  # such as T5's sentinels


def encode_targets(tokenizer: Tokenizer, targets: Sequence[str], seq_len: int) -> list[EncodedText]:
    """Encode targets with their end token. One that is truncated has none, since it does not end there."""
    encoded = encode_texts(
        tokenizer.reading_special_tokens, [[tokenizer.cut("target", text)] for text in targets], seq_len
    )
    return [row._replace(ids=row.ids[:-1], types=row.types[:-1]) if row.truncated else row for row in encoded]


@torch.no_grad()
def write_targets(
    network: EncoderDecoder, tokenizer: Tokenizer, sources: Sequence[EncodedText], **options: Any
) -> list[Written]:
    """Generate for each encoded source, as its `generation_config.json` and any other `options` say."""
    own = network.generation
    limit = options.get("max_new_tokens") or own.get("max_new_tokens")
    limit = limit or (own["max_length"] - 1 if own.get("max_length") else _USUAL_NEW_TOKENS)
    options |= {"max_new_tokens": min(limit, network.target_context - 1), "num_return_sequences": 1}

    def run(batch: list[int]) -> list[list[int]]:
        inputs = collate_rows([sources[at] for at in batch], causal=False).to(network.device)
        return network.generate(replace(inputs, output_positions=None), **options)

    written, beams = [], options.get("num_beams") or own.get("num_beams") or 1
    sizes = [len(row.ids) + _TOKENS_PER_BEAM * beams for row in sources]
    for _, *tokens in in_row_order(map_by_length(run, sizes, network.device)):
        # BART is made to end at the limit, so an end there is no choice of its own.
        ended = tokenizer.end_id in tokens[: options["max_new_tokens"] - bool(own.get("forced_eos_token_id"))]
        written.append(Written(tokenizer.decode(tokens).strip(), not ended))
    return written


def answer_sources(
    network: EncoderDecoder,
    tokenizer: Tokenizer,
    sources: Sequence[str],
    prefix: str | None = None,
    **options: Any,
) -> list[Written]:
    """Generate for each text, by default after the model's own prefix, and warn of what was cut."""
    encoded = encode_sources(
        tokenizer, sources, network.task.prefix if prefix is None else prefix, network.seq_len
    )
    warning = f"{{count:,}} of {{total:,}} sources were truncated to {network.seq_len:,} tokens"
    warn_of_count(warning, sum(each.truncated for each in encoded), len(encoded))
    written = write_targets(network, tokenizer, encoded, **options)
    warning = "{count:,} of {total:,} answers reached their limit of tokens before they had ended"
    warn_of_count(warning, sum(each.is_cut for each in written), len(written))
    return written


def _build_pipeline(network: EncoderDecoder, tokenizer: Tokenizer, sample: TableSample) -> Pipeline[Answer]:
    rows, trained_on = list(map(unnest, sample.rows)), network.task.text_columns
    column = find_source_column(rows, sample.text.with_default(trained_on, rows[0]))
    check_header(rows, [column], trained_on, sample.text)

    def read(row: Row) -> str:
        return unnest(row).text(column, sample.text.key)

    def run(rows: Sequence[Row]) -> list[Answer]:
        written = answer_sources(network, tokenizer, list(map(read, rows)), do_sample=False)
        return [{"prediction": each.text} for each in written]

    inputs = [column if sample.rows[0].has(column) else "translation"]
    return Pipeline(inputs, run, {"prediction": None}, NO_TEXT, check=check_each_row(read))


def _metrics(tallies: Mapping[str, Tensor], task: TaskConfig) -> dict[str, float]:
    return {name: text_metric(name, tallies[name].numpy()) for name in TEXT_METRICS if name in tallies}


TEXT_TO_TEXT = Task(
    kind=SEQ2SEQ,
    reader=TranslationDatasetBuilder,
    head=None,
    stock_class="ForSeq2SeqLM",
    metrics=_metrics,
    pipeline=_build_pipeline,
    title="text-to-text model",
    hub_task="text-generation",
    peft_task="SEQ_2_SEQ_LM",
    bodies=(ENCODER_DECODER,),
    model_types=("t5", "mt5", "umt5", "bart", "marian"),
    outputs=(),
    usage=_USAGE,
)
