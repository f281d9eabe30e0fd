"""`generate` for an encoder-decoder, which answers each prompt whole and does not continue it."""

import secrets
from collections.abc import Sequence
from typing import Any

import torch

from etude.data.chat.dataset import Prompt
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.inference.generate import Sampling
from etude.model.encoder_decoder import EncoderDecoder
from etude.tasks.seq2seq import answer_sources


def answer_prompts(
    network: EncoderDecoder, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> list[str]:
    """Return each prompt's samples in turn. It searches as the model says, unless sampling is asked for."""
    if (
        sampling.stop
        or sampling.chat
        or sampling.system
        or not all(isinstance(each, str) or each.plain for each in prompts)
    ):
        raise ConfigError(
            "An encoder-decoder reads a text, and takes no chat, system prompt or stop strings."
        )
    texts = [each if isinstance(each, str) else each.text for each in prompts]
    if not all(map(str.strip, texts)):
        raise DataError("A prompt is empty, but an encoder-decoder needs a text to answer.")
    drawn = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    given = {"num_beams": sampling.beams, "repetition_penalty": sampling.repetition_penalty}
    options: dict[str, Any] = {"max_new_tokens": sampling.max_new_tokens}
    if sampling.temperature == 0:
        options["do_sample"] = False
    elif sampling.samples > 1 or any(value is not None for value in drawn.values()):
        options |= {"do_sample": True, "num_beams": 1, "top_k": 0}
        given |= drawn
    options |= {name: value for name, value in given.items() if value is not None}
    with torch.random.fork_rng([network.device] if network.device.type == "cuda" else []):
        torch.manual_seed(secrets.randbits(63) if sampling.seed is None else sampling.seed)
        repeated = [text for text in texts for _ in range(sampling.samples)]
        return [each.text for each in answer_sources(network, tokenizer, repeated, **options)]
