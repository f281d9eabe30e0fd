"""Tokenizers and tiny models with chat templates, built with `transformers` alone."""

import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from tokenizers import decoders, models, pre_tokenizers, processors

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
_MARKER = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def published(name):
    return (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template, eos="</s>"):
    """Bytes, the template's markers as special tokens, and a few merges that can cross a prompt's end."""
    merges = [("Ċ", "Ċ"), ("Ġ", "A"), (">", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *dict.fromkeys(_MARKER.findall(template or ""))])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )


def sentencepiece_tokenizer():
    """As Llama 2's: it starts every text with `<s>` and a space."""
    merges = [("▁", "c"), ("a", "t")]
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), *map("".join, merges)]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def saved_model(tokenizer, folder="base", context=2048, kind=hf.LlamaConfig, blank=(), **settings):
    """A random model. The rows of the `blank` tokens are zero, as rows are that training never reached."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": context, "vocab_size": len(tokenizer)}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(
            kind(**sizes | ids | {"initializer_range": 0.2} | settings)
        )
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[tokenizer.convert_tokens_to_ids(list(blank))] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
