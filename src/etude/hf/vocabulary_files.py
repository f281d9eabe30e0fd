"""The tokenizers that `transformers` has only as Python classes, and saves in files of their own.

Marian's cuts a source and a target by two SentencePiece models. In a run, those are settings of a tokenizer
that only looks their pieces up. A CTC model's lists the characters that its head has as labels.
"""

import base64
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from etude.config.settings import validate_stored
from etude.data.text.tokenizer import SENTENCEPIECE, SETTINGS_FILE, Tokenizer
from etude.errors import ModelError
from etude.hf.limits import MAX_LABELS, int_between
from etude.model.config import TransformerConfig
from etude.tasks.ctc import UNKNOWN, WORD_BREAK, find_blank
from etude.utils.files import read_json, to_json

VOCABULARY_FILE = "vocab.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"  # in which transformers 5 nests the other
MARIAN_CLASS = "MarianTokenizer"


def convert_marian(hf_tokenizer: Any) -> Tokenizer:
    """Return a `MarianTokenizer` as Etude's."""
    if hf_tokenizer.separate_vocabs:
        raise ModelError("Its source and target have separate vocabularies, which Etude does not read.")
    roles = {f"{role}_token": str(getattr(hf_tokenizer, f"{role}_token")) for role in ("eos", "pad", "unk")}
    backend = tokenizers.Tokenizer(models.WordLevel(hf_tokenizer.encoder, roles["unk_token"]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(" ", "removed"), decoders.Metaspace()
    backend.add_special_tokens(list(roles.values()))
    end = roles["eos_token"], hf_tokenizer.eos_token_id
    backend.post_processor = processors.TemplateProcessing(["$A", end[0]], ["$A", "$B", end[0]], [end])
    sides = zip(("source", "target"), hf_tokenizer.spm_files, strict=True)
    pieces = {side: base64.b64encode(Path(path).read_bytes()).decode() for side, path in sides}
    kept = {name: getattr(hf_tokenizer, name) for name in ("source_lang", "target_lang", "model_max_length")}
    return Tokenizer(
        backend.to_str(), roles | kept | {"tokenizer_class": MARIAN_CLASS, SENTENCEPIECE: pieces}
    )


def marian_files(tokenizer: Tokenizer) -> dict[str, str | bytes]:
    """Return the files from which `transformers` loads a tokenizer that `convert_marian` made."""
    settings = dict(tokenizer.settings)
    pieces = {f"{side}.spm": base64.b64decode(text) for side, text in settings.pop(SENTENCEPIECE).items()}
    vocabulary = dict(sorted(tokenizer.backend.get_vocab().items(), key=lambda entry: entry[1]))
    return {**pieces, VOCABULARY_FILE: to_json(vocabulary), SETTINGS_FILE: to_json(settings)}


def with_ctc_files(config: Mapping[str, Any], find: Callable[[str], Path | None]) -> dict[str, Any]:
    """Return a wav2vec2 config with what its other files say: how it scales audio, and any head's labels."""
    completed = dict(config)
    if "do_normalize" not in config and (path := find(PREPROCESSOR_FILE) or find(_PROCESSOR_FILE)):
        extractor = read_json(path, ModelError)
        extractor = validate_stored(dict[str, Any], extractor.get("feature_extractor", extractor), str(path))
        completed["do_normalize"] = bool(extractor.get("do_normalize", True))
    if "etude_task" in config or not "".join(config.get("architectures") or ()).endswith("ForCTC"):
        return completed
    path = find(VOCABULARY_FILE)
    if path is None:
        raise ModelError(f"It has a CTC head, but no {VOCABULARY_FILE} that names the head's outputs.")
    ids = validate_stored(dict[str, int], read_json(path, ModelError), str(path))
    size = validate_stored(int_between(1, MAX_LABELS), config.get("vocab_size", len(ids)), "vocab_size")
    labels = {id_: WORD_BREAK if token == " " else token for token, id_ in ids.items()}
    return completed | {"id2label": {str(id_): labels.get(id_, f"<unused{id_}>") for id_ in range(size)}}


def ctc_files(architecture: TransformerConfig, masks_padding: bool) -> dict[str, str | bytes]:
    """Return the files of the `Wav2Vec2Processor` for a model with a CTC head."""
    assert architecture.task is not None
    labels = architecture.task.labels
    unknown = next((label for label in labels if label.strip("<>[]").lower() == "unk"), UNKNOWN)
    roles: dict[str, str | None] = {
        "pad_token": labels[find_blank(labels)],
        "unk_token": unknown,
        "word_delimiter_token": WORD_BREAK,
    }
    roles |= {
        f"{role}_token": token if token in labels else None
        for role, token in (("bos", "<s>"), ("eos", "</s>"))
    }
    extractor: dict[str, object] = {
        "do_normalize": architecture.normalise,
        "return_attention_mask": masks_padding,
    }
    extractor |= {"processor_class": "Wav2Vec2Processor"}  # for an adapter, which has no config to tell by
    return {
        VOCABULARY_FILE: json.dumps({label: index for index, label in enumerate(labels)}, ensure_ascii=False),
        SETTINGS_FILE: to_json(roles | {"tokenizer_class": "Wav2Vec2CTCTokenizer"}),
        PREPROCESSOR_FILE: to_json(extractor | {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}),
    }
