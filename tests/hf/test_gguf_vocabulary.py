"""llama.cpp's token ids against those of `tokenizers`, and the tokenizers that a GGUF export refuses."""

import json
from functools import cache

import pytest
import tokenizers
import transformers as hf
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

import etude
from benchmarks import llama_programs as llama
from etude.data.text.tokenizer import train_byte_level_bpe, train_wordpiece

import bases
import chat_models
import support

needs_llama = pytest.mark.skipif(not llama.find("llama-tokenize"), reason="needs llama.cpp")
TEXT = (
    "The otter's 1234567 hats, I'M told,  weren't   there.\n\n\tIt cost $12.50 (or 99%)!\r\n"
    "話說天下大勢，分久必合，合久必分。Я ехал на перекладных из Тифлиса. Ёлка! Café naïve 🙂 x  \n"
)
UNSEEN = "Quixotic 2025 ☃ 龍 щука"
QWEN_WORDS = json.loads(hf.Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]
QWEN_PATTERN = QWEN_WORDS["pattern"]["Regex"]
LLAMA_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


@cache
def learned(kind):
    """The vocabulary and merges of a BPE that joins anything, so that a wrong pre-tokenizer shows."""
    learner = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        learner.normalizer, options = normalizers.Replace(" ", "▁"), {"special_tokens": BYTES}
    trainer = trainers.BpeTrainer(vocab_size=700, max_token_length=6, show_progress=False, **options)
    learner.train_from_iterator([TEXT, TEXT[::-1], *support.stories(5)], trainer)
    model = json.loads(learner.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def split(pattern):
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])


def byte_level(pre_tokenizer=None, normalizer=None, added=(), template=None, **options):
    backend = tokenizers.Tokenizer(models.BPE(*learned("bytes"), **options))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizer or pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    return finished(backend, normalizer, added, template)


def sentencepiece(scheme=None, normalizer=None, added=(), template="<s> $A", extra=(), **options):
    vocabulary, merges = learned("pieces")
    vocabulary = vocabulary | {token: len(vocabulary) + at for at, token in enumerate(extra)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, **{"byte_fallback": True} | options))
    if scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return finished(backend, normalizer, added, template)


def finished(backend, normalizer, added, template):
    backend.normalizer = normalizer
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(list(added))
    if template:
        ids = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def gemma():
    vocabulary, merges = learned("pieces")
    special = {token: len(vocabulary) + at for at, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>"])}
    return hf.GemmaTokenizer(vocab=vocabulary | special, merges=merges, add_bos_token=True)


def etudes_own(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    roles = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def word_pieces(lowercase=True, added=()):
    tokenizer = etudes_own(train_wordpiece(lambda: [TEXT, TEXT, *support.stories(5)], 300, lowercase))
    tokenizer.add_tokens(list(added))
    return tokenizer


def exported(tokenizer):
    if isinstance(tokenizer.backend_tokenizer.model, models.WordPiece):
        bases.saved(bases.small(hf.BertModel, vocab_size=len(tokenizer)), tokenizer, "base")
    else:
        chat_models.saved_model(tokenizer, vocab_size=len(tokenizer) + 3)
    return etude.export("base", "out", format="gguf", quiet=True)


LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
WORDS = [AddedToken(word, normalized=False) for word in ("hats, I", "<think>")]
MARKED = " a</s> b<think>c</s>"
SUPPORTED = {
    "etude": (lambda: etudes_own(train_byte_level_bpe(lambda: [TEXT] * 2, 400)), "<|endoftext|>"),
    "no merges": (lambda: etudes_own(train_byte_level_bpe(lambda: [TEXT], 257)), ""),
    "gpt2": (lambda: byte_level(added=WORDS), MARKED),
    "smollm": (lambda: byte_level(DIGITS), MARKED),
    "qwen": (lambda: byte_level(split(QWEN_PATTERN), normalizers.NFC(), ["<think>"]), MARKED),
    "llama3": (lambda: byte_level(split(LLAMA_PATTERN), template="<s> $A", ignore_merges=True), MARKED),
    "llama3 without a start": (lambda: byte_level(split(LLAMA_PATTERN), ignore_merges=True), MARKED),
    "llama3 with merges": (lambda: byte_level(split(LLAMA_PATTERN), template="<s> $A </s>"), MARKED),
    "llama2 legacy": (lambda: sentencepiece(normalizer=LEGACY, added=WORDS), MARKED),
    "llama2": (lambda: sentencepiece("first"), "</s>"),
    "llama2 always": (lambda: sentencepiece("always"), "</s>a"),
    "no prefix": (lambda: sentencepiece("never", template=None), MARKED),
    "gemma": (gemma, "<eos> a"),
    "bert": (word_pieces, " [MASK] [SEP]"),
}


@needs_llama
@pytest.mark.parametrize("name", SUPPORTED)
def test_llama_cpp_gives_the_same_ids(name):
    make, ending = SUPPORTED[name]
    tokenizer, text = make(), TEXT + UNSEEN + ending
    assert llama.token_ids(exported(tokenizer), text) == tokenizer.encode(text)


def unigram():
    backend = tokenizers.Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.0)], 0, False))
    return finished(backend, None, (), None)


REFUSED = {
    "normalizer and pre-tokenizer.*Split": lambda: byte_level(split(r"\w+|\W")),
    "normalizer and pre-tokenizer.*NFKC": lambda: byte_level(normalizer=normalizers.NFKC()),
    "normalizer and pre-tokenizer.*none": sentencepiece,
    "add_prefix_space": lambda: byte_level(pre_tokenizers.ByteLevel(True)),
    "ignore_merges": lambda: byte_level(ignore_merges=True),
    "dropout": lambda: byte_level(dropout=0.1),
    "'<x>' sets rstrip": lambda: byte_level(added=[AddedToken("<x>", rstrip=True)]),
    "'hat' sets single_word": lambda: byte_level(added=[AddedToken("hat", single_word=True)]),
    "'covid' sets normalized": lambda: word_pieces(added=["covid"]),
    "several tokens": lambda: byte_level(template="<s> </s> $A"),
    "byte_fallback": lambda: sentencepiece("first", byte_fallback=False),
    "no merge makes its token '天x'": lambda: sentencepiece("first", extra=["天x"]),
    "a space after its added token": lambda: sentencepiece("first", added=WORDS),
    "cased": lambda: word_pieces(lowercase=False),
    "Unigram": unigram,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(cause):
    with pytest.raises(etude.ModelError, match=f"cannot be written as GGUF: .*{cause}"):
        exported(REFUSED[cause]())


@needs_llama
@pytest.mark.parametrize(
    ("scheme", "template"),
    [
        ("first", "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"),
        ("first", "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"),
        ("always", "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"),
    ],
)
def test_sentencepiece_chats_have_the_same_ids(scheme, template):
    """The last two have no start token, though their tokenizer adds one to plain text."""
    tokenizer = sentencepiece(scheme)
    tokenizer.chat_template = template
    chat = [{"role": role, "content": "The otter"} for role in ("user", "assistant", "user")]
    with llama.serve(exported(tokenizer)) as ask:
        prompt = ask("/apply-template", messages=chat)["prompt"]
        ids = ask("/tokenize", content=prompt, add_special=True)["tokens"]
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def test_a_chat_whose_spaces_llama_cpp_would_double_is_refused():
    tokenizer = sentencepiece("always")
    tokenizer.chat_template = "{% for m in messages %}<s> {{ m.content }}</s>{% endfor %}"
    with pytest.raises(etude.ModelError, match="double the space"):
        exported(tokenizer)
