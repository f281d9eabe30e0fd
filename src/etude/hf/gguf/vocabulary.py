"""Describing a tokenizer to llama.cpp, which has three of its own: byte-level BPE, SentencePiece, WordPiece.

A GGUF file holds the tokens but not the steps around them, only the name of a set of steps that llama.cpp has
built in. With the wrong name the model still runs, on other ids. So each step of the pipeline must be one
that is listed here.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tokenizers import pre_tokenizers

from etude.data.chat.messages import Conversation
from etude.data.chat.template import ChatTemplate, collect_stop_ids, is_chat_model
from etude.data.text.encode import token_pattern
from etude.data.text.tokenizer import PIPELINE_FILE, Tokenizer
from etude.errors import DataError
from etude.hf.gguf import Metadata, refusal
from etude.utils.logging import logger

Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json has it

_SPACE = "▁"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_GPT2_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _words_then_bytes(digits: str) -> list[Step]:
    split = {"type": "Split", "pattern": {"Regex": _WORDS.replace("DIGITS", digits)}}
    return [split | {"behavior": "Isolated", "invert": False}, _GPT2_WORDS | {"use_regex": False}]


# By llama.cpp's name: the pre-tokenizer, and whether a word that is a token skips the merges.
_BYTE_LEVEL: dict[str, tuple[list[Step], bool]] = {
    "gpt-2": ([_GPT2_WORDS], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _GPT2_WORDS], False),
    "qwen2": (_words_then_bytes(r"\p{N}"), False),
    "llama-bpe": (_words_then_bytes(r"\p{N}{1,3}"), True),
    "smaug-bpe": (_words_then_bytes(r"\p{N}{1,3}"), False),
}
_NFC = {"type": "NFC"}  # Qwen's. llama.cpp skips it, which changes nothing in text that is composed already.

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "split": False}
# SentencePiece's steps, and where they add a space. llama.cpp adds none, or one before "every" text between
# added tokens. "always" leaves out the texts that begin with a space, and "first" also all but the first.
_SENTENCEPIECE: list[tuple[list[Step], str]] = [
    ([_MARK_SPACES], "never"),
    (
        [_MARK_SPACES, _SPLIT_AT_SPACES | {"invert": False}],
        "never",
    ),  # Gemma's, with no space left to split at
    ([{"type": "Prepend", "prepend": _SPACE}, _MARK_SPACES], "every"),
    *(([_METASPACE | {"prepend_scheme": scheme}], scheme) for scheme in ("never", "first", "always")),
]
_BERT_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
_WORDPIECE = [
    [_BERT_NORMALIZER | {"strip_accents": strips, "lowercase": True}, {"type": "BertPreTokenizer"}]
    for strips in (None, True)
]

_END_ROLES = ("eos", "eot", "eom")  # GGUF's places for the tokens that end generation
# llama.cpp also stops at these wherever a vocabulary has them, so they need no place.
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")


class TokenType(IntEnum):
    """GGUF's kinds of token."""

    NORMAL = 1
    CONTROL = 3  # a special token: it is not printed
    USER_DEFINED = 4  # any other added token
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as llama.cpp will run it."""

    metadata: Metadata
    stops: list[str]  # the tokens that end generation
    chat: ChatTemplate | None  # of a model that was tuned on it
    start: str  # the token that llama.cpp puts before every text, or ""


@dataclass
class _Pieces:
    """What differs between the three kinds of tokenizer."""

    settings: Metadata  # without the prefix of their keys
    tokens: dict[int, str]  # the model's own, as llama.cpp spells them
    types: dict[int, TokenType] = field(default_factory=dict)  # where the usual rule is wrong
    scores: dict[int, float] | None = None
    space: str = "never"  # where the tokenizer adds one


def convert_tokenizer(tokenizer: Tokenizer, rows: int, generates: bool) -> Vocabulary:
    """Describe the tokenizer of an embedding with so many `rows`, or refuse one that llama.cpp lacks."""
    pipeline = json.loads(tokenizer.backend.to_str())
    pieces = _read_pieces(pipeline, tokenizer, generates)
    opening, closing = tokenizer.affixes
    if len(opening) > 1 or len(closing) > 1:
        raise refusal("its tokenizer puts several tokens before or after each text, and llama.cpp only one")
    chat = ChatTemplate(tokenizer) if generates and is_chat_model(tokenizer) else None
    sample = _sample_chat(chat) if chat else ""
    start = tokenizer.backend.id_to_token(opening[0]) if opening else ""
    if chat and not sample.startswith(start):
        start = ""  # llama.cpp would add it to chats too, which the model learned without it
    adds_space, leads = _choose_spaces(pieces, pipeline["added_tokens"], sample)
    sources = _template_sources(tokenizer, "{{ ' ' }}" if leads else "") if chat else {}

    turn_ends = collect_stop_ids(tokenizer, chat.turn_end, chat.call_end) if chat else []
    ends = [id_ for id_ in dict.fromkeys([*closing, *tokenizer.stop_ids, *turn_ends]) if 0 <= id_ < rows]
    tokens, types = _list_tokens(pieces, pipeline["added_tokens"], rows)
    ids = {role: tokenizer.special_id(name) for role, name in (("unknown", "unk"), ("padding", "pad"))}
    ids["bos"] = opening[0] if opening else tokenizer.special_id("bos", "cls", "eos")
    ids |= _place_ends(ends, tokens)
    if tokenizer.is_wordpiece:
        ids |= {"seperator": closing[0], "mask": tokenizer.special_id("mask")}  # GGUF's own spelling
    values = pieces.settings | {f"{role}_token_id": id_ for role, id_ in ids.items() if id_ is not None}
    values |= {"tokens": tokens, "token_type": types, "eos_token_ids": ends}  # Ollama reads the last
    values |= {"add_bos_token": bool(start), "add_eos_token": bool(closing), "add_space_prefix": adds_space}
    if pieces.scores is not None:
        values["scores"] = [pieces.scores.get(id_, 0.0) for id_ in range(rows)]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    for name, source in sources.items():
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = source
    if leads:
        chat = ChatTemplate(tokenizer.with_settings(chat_template=sources))
    return Vocabulary(metadata, [tokens[id_] for id_ in ends], chat, start)


def _read_pieces(pipeline: dict[str, Any], tokenizer: Tokenizer, generates: bool) -> _Pieces:
    model, steps = pipeline["model"], _flatten(pipeline["normalizer"]) + _flatten(pipeline["pre_tokenizer"])
    _check_added_tokens(pipeline, ignores_spaces=model["type"] == "WordPiece")
    if model["type"] == "WordPiece":
        if generates:
            raise refusal("llama.cpp generates no text with a WordPiece tokenizer")
        return _read_wordpiece(model, steps, tokenizer)
    if model["type"] != "BPE":
        raise refusal(f"its tokenizer is {model['type']}, and the export knows BPE and WordPiece")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise refusal(f"its tokenizer sets {option}, which llama.cpp's BPE lacks")
    if any(step["type"] == "ByteLevel" for step in steps):
        return _read_byte_level(model, steps)
    return _read_sentencepiece(model, steps, pipeline["added_tokens"])


def _read_byte_level(model: dict[str, Any], steps: list[Step]) -> _Pieces:
    if any(step.get("add_prefix_space") for step in steps):
        raise refusal("its tokenizer sets add_prefix_space, which llama.cpp's byte-level BPE lacks")
    own = (steps[1:] if steps[0] == _NFC else steps), model["ignore_merges"]
    name = next((name for name, known in _BYTE_LEVEL.items() if known == own), None)
    if name is None:
        is_known = any(own[0] == known for known, _ in _BYTE_LEVEL.values())
        raise refusal("its tokenizer sets ignore_merges") if is_known else _unknown_steps(steps)
    # Both drop a byte that has no token, as SmolLM2 lacks some, unless the tokenizer has a stand-in for it.
    has_stand_in = model["unk_token"] or model["byte_fallback"]
    if has_stand_in and not model["vocab"].keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise refusal("its tokenizer lacks some bytes, which llama.cpp would drop")
    # llama.cpp needs a merge even for a vocabulary of bytes alone. This one never applies.
    merges = [" ".join(pair) for pair in model["merges"]] or ["<no> <merge>"]
    return _Pieces({"model": "gpt2", "pre": name, "merges": merges}, _by_id(model))


def _read_sentencepiece(model: dict[str, Any], steps: list[Step], added: list[dict[str, Any]]) -> _Pieces:
    space = next((space for known, space in _SENTENCEPIECE if known == steps), None)
    if space is None:
        raise _unknown_steps(steps)
    vocabulary: dict[str, int] = model["vocab"]
    spelled = {byte: f"<0x{byte:02X}>" for byte in range(256)}
    # Gemma has the tab itself in place of its byte.
    lacking = [byte for byte, token in spelled.items() if token not in vocabulary]
    if not model["byte_fallback"] or any(byte > 127 or chr(byte) not in vocabulary for byte in lacking):
        raise refusal(
            "its tokenizer has no byte_fallback to every byte, which llama.cpp's SentencePiece needs"
        )
    if model["ignore_merges"]:
        raise refusal("its tokenizer sets ignore_merges")
    types = {vocabulary[token]: TokenType.BYTE for token in spelled.values() if token in vocabulary}
    # llama.cpp joins the two neighbours that make the token of the highest score, by a merge or not.
    scores = {vocabulary[a + b]: -float(rank) for rank, (a, b) in reversed(list(enumerate(model["merges"])))}
    unmerged = vocabulary.keys() - {token["content"] for token in added} - set(spelled.values())
    for token in sorted(token for token in unmerged if vocabulary[token] not in scores):
        if any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token))):
            raise refusal(f"no merge makes its token {token!r}, which llama.cpp would use all the same")
    # Gemma lists its runs of spaces as added tokens too. llama.cpp would print those with their marks.
    runs = (token["id"] for token in added if _SPACE in token["content"] and not token["special"])
    types |= {id_: TokenType.NORMAL for id_ in runs if id_ in scores}
    return _Pieces({"model": "llama", "pre": "default"}, _by_id(model), types, scores, space)


def _read_wordpiece(model: dict[str, Any], steps: list[Step], tokenizer: Tokenizer) -> _Pieces:
    if any(step.get("lowercase") is False or step.get("strip_accents") is False for step in steps):
        raise refusal("its tokenizer is cased or keeps accents, and llama.cpp's WordPiece drops both")
    if steps not in _WORDPIECE:
        raise _unknown_steps(steps)
    if not all(tokenizer.affixes):
        raise refusal("its tokenizer adds no [CLS] and [SEP], and llama.cpp's WordPiece always does")
    # llama.cpp marks the pieces that begin a word, and not those that continue one.
    prefix = model["continuing_subword_prefix"]
    tokens = {
        id_: token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else _SPACE + token
        for token, id_ in model["vocab"].items()
    }
    return _Pieces({"model": "bert", "pre": "default"}, tokens)


def _check_added_tokens(pipeline: dict[str, Any], ignores_spaces: bool) -> None:
    """Refuse an added token that is not matched just as it is spelled, which is all that llama.cpp does."""
    options = ["single_word"] if ignores_spaces else ["single_word", "lstrip", "rstrip"]
    if _flatten(pipeline["normalizer"]) not in ([], [_NFC]):
        options.append("normalized")
    for token in pipeline["added_tokens"]:
        for option in options:
            if token[option]:
                raise refusal(f"its added token {token['content']!r} sets {option}, which llama.cpp lacks")


def _choose_spaces(pieces: _Pieces, added: list[dict[str, Any]], chat: str) -> tuple[bool, bool]:
    """Return whether llama.cpp is to add spaces, and whether the chat template must begin with one instead.

    It cannot add one at the start alone. So it adds none for a model that has a sample `chat`, whose special
    tokens matter more than a plain prompt's first word.
    """
    if pieces.space in ("never", "every"):
        return pieces.space == "every", False
    pattern = token_pattern(token["content"] for token in added)
    if pieces.space == "first" and chat:
        logger.info("llama.cpp will tokenize chats as Etude does. Begin a plain prompt with a space.")
        return False, not (pattern.match(chat) or chat.startswith(" "))
    if words := [token["content"] for token in added if not token["special"]]:
        raise refusal(f"llama.cpp would put a space after its added token {words[0]!r}")
    if re.search(f"(?:^|{pattern.pattern}) ", chat):
        raise refusal("llama.cpp would double the space after a special token of its chat template")
    return True, False


def _list_tokens(pieces: _Pieces, added: list[dict[str, Any]], rows: int) -> tuple[list[str], list[int]]:
    """Return each row's token and type. An embedding may be padded with rows that no token has."""
    texts = pieces.tokens | {token["id"]: token["content"] for token in added}
    types = dict.fromkeys(pieces.tokens, TokenType.NORMAL)
    types |= {
        token["id"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED for token in added
    }
    types |= pieces.types
    tokens = [texts.get(id_, f"[PAD{id_}]") for id_ in range(rows)]
    [(commonest, count)] = Counter(tokens).most_common(1)
    if count > 1:
        raise refusal(f"two of its tokens would both be {commonest!r}")
    return tokens, [int(types.get(id_, TokenType.UNUSED)) for id_ in range(rows)]


def _place_ends(ends: list[int], tokens: list[str]) -> dict[str, int]:
    """Give the end tokens their roles. The first must be `eos`, which chat templates print."""
    others = [id_ for id_ in ends[1:] if tokens[id_] not in _KNOWN_ENDS]
    if len(others) >= len(_END_ROLES):
        raise refusal(
            f"it has {len(ends)} end tokens, and llama.cpp would not stop at {tokens[others[-1]]!r}"
        )
    return dict(zip(_END_ROLES, ends[:1] + others, strict=False))


def _template_sources(tokenizer: Tokenizer, opening: str) -> dict[str, str]:
    """Return the chat templates by name, each after this `opening`."""
    template = tokenizer.settings["chat_template"]
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    named = template if isinstance(template, dict) else {"default": template}
    return {name: opening + named[name] for name in ("default", "tool_use") if name in named}


def _sample_chat(template: ChatTemplate) -> str:
    turns = [{"role": role, "content": "Text"} for role in ("system", "user", "assistant", "user")]
    try:
        return template.render(Conversation([*turns[1:]]), generation_prompt=True)
    except DataError:  # some need a system message
        return template.render(Conversation([*turns]), generation_prompt=True)


def _flatten(step: Step | None) -> list[Step]:
    """Return the steps of a normalizer or a pre-tokenizer, without the option that only moves offsets."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        parts = step.get("normalizers") or step.get("pretokenizers") or []
        return [each for part in parts for each in _flatten(part)]
    return [{name: value for name, value in step.items() if name != "trim_offsets"}]


def _unknown_steps(steps: list[Step]) -> Exception:
    named = ", ".join(step["type"] for step in steps) or "none"
    return refusal(
        f"llama.cpp is not known to have the normalizer and pre-tokenizer of its {PIPELINE_FILE} ({named}, "
        "with their patterns and options), so it would give other token ids"
    )


def _by_id(model: dict[str, Any]) -> dict[int, str]:
    return {id_: token for token, id_ in model["vocab"].items()}
