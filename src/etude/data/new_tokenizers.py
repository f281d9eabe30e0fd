"""Learning a tokenizer from text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from etude.data.tokenizer import END_OF_TEXT, GENERIC_CLASS, Tokenizer
from etude.errors import ConfigError

Texts = Callable[[], Iterable[str]]
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_RARE = 3  # a character that occurs no more often is cheaper to spell in bytes


def alphabet_size(texts: Texts, kind: str) -> int:
    """About how many tokens the text's characters take, before any are left for words."""
    counts = Counter[str]()
    for text in texts():
        counts.update(text)
    if kind == "bpe":
        return sum(count > _RARE for count in counts.values())
    learner = _bert_pipeline(models.WordPiece(), lowercase=False)
    return len(counts) + sum(_joins_words(learner, character) for character in counts)


def train_byte_level_bpe(texts: Texts, vocab_size: int) -> Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts(), trainer)
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return Tokenizer(
        backend.to_str(), settings | {f"{role}_token": END_OF_TEXT for role in ("bos", "eos", "pad")}
    )


def train_wordpiece(texts: Texts, vocab_size: int, lowercase: bool) -> Tokenizer:
    learner = _bert_pipeline(models.WordPiece(), lowercase)
    # The library numbers continuing characters in the order of a hash table, and breaks ties between
    # merges by those numbers. Entering them first, sorted, makes it reproducible.
    inner: set[str] = set()
    for text in texts():
        inner.update(re.findall(r"(?<=\S)\S", learner.normalizer.normalize_str(text)))
    continuing = [f"##{character}" for character in sorted(inner) if _joins_words(learner, character)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*_BERT_TOKENS.values(), *continuing],
        show_progress=False,
    )
    learner.train_from_iterator(texts(), trainer)
    vocabulary = learner.get_vocab()
    if len(vocabulary) > vocab_size:
        raise ConfigError(f"The text's characters alone need tokenizer.vocab_size={len(vocabulary)} or more.")
    backend = _bert_pipeline(models.WordPiece(vocabulary, unk_token=_BERT_TOKENS["unk"]), lowercase)
    backend.add_special_tokens(list(_BERT_TOKENS.values()))
    backend.post_processor = processors.BertProcessing(
        ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
    )
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "do_lower_case": lowercase,
    }
    return Tokenizer(
        backend.to_str(), settings | {f"{role}_token": token for role, token in _BERT_TOKENS.items()}
    )


def _bert_pipeline(model: models.WordPiece, lowercase: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _joins_words(backend: tokenizers.Tokenizer, character: str) -> bool:
    """Punctuation and Chinese characters always stand alone."""
    return len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{character}"))) == 1
