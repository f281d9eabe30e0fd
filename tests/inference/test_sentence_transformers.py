"""`embed` gives the vectors that sentence-transformers gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import etude

from support import write

TEXTS = ["The Cat follows the river.", "WREN", "the hill [SEP] the otter", "The lynx wakes the hill. " * 30]
WIDTH = 16
STACKS = {
    "normalised": lambda: [modules.Pooling(WIDTH, "cls"), modules.Normalize()],
    "dense": lambda: [
        modules.Pooling(WIDTH, ["max", "mean_sqrt_len_tokens", "lasttoken"]),
        modules.Dense(3 * WIDTH, 12),
        modules.Dropout(0.5),
        modules.Dense(12, 9, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(9),
    ],
    "without the prompt": lambda: [modules.Pooling(WIDTH, ["weightedmean", "mean", "cls"], False)],
}


@pytest.fixture(scope="module")
def body(base, tmp_path_factory):
    """A BERT with random weights, whose tokenizer tells capitals from small letters."""
    folder = tmp_path_factory.mktemp("body")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base() / "model")
    vocabulary = tokenizer.get_vocab()
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "max_position_embeddings": 64}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def assert_same_vectors(folder, atol=1e-5):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(etude.embed(folder, TEXTS, quiet=True), expected, atol=atol)
    return expected


def old_layout(body, inner="", last="sentence_transformers.models.Normalize"):
    """As the library's releases before its fifth saved a model."""
    shutil.copytree(body, Path("old", inner))
    kinds = {
        inner: "sentence_transformers.models.Transformer",
        "1_Pooling": "sentence_transformers.models.Pooling",
        "2_Last": last,
    }
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": kind}
            for index, (path, kind) in enumerate(kinds.items())
        ],
        Path(inner, "sentence_bert_config.json"): {"max_seq_length": 12, "do_lower_case": True},
        "1_Pooling/config.json": {
            "word_embedding_dimension": WIDTH,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_cls_token": True,
            "pooling_mode_max_tokens": False,
        },
    }
    for name, content in files.items():
        write(Path("old", name), json.dumps(content))
    return Path("old").absolute()


@pytest.mark.parametrize("stack", STACKS)
def test_a_model_as_the_library_saves_it(body, stack):
    parts = [modules.Transformer(str(body), max_seq_length=20), *STACKS[stack]()]
    prompted = {"prompts": {"query": "the badger: "}, "default_prompt_name": "query", "truncate_dim": 40}
    options = {} if stack == "normalised" else prompted
    SentenceTransformer(modules=parts, device="cpu", **options).save("saved", create_model_card=False)
    expected = assert_same_vectors("saved")
    np.testing.assert_allclose(etude.load("saved", quiet=True).embed(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("inner", ["", "0_Transformer"])
def test_a_model_in_the_old_layout(body, inner):
    assert assert_same_vectors(old_layout(body, inner)).shape == (len(TEXTS), 2 * WIDTH)


def test_a_loaded_model_makes_one_pass_a_call_and_follows_each_calls_options(body):
    folder, passes = old_layout(body), []
    model = etude.load(folder, quiet=True)
    for options in ({}, {"normalize": True}, {"context": 5}, {"pooling": "max"}, {}):
        expected = etude.embed(folder, [*TEXTS, ""], quiet=True, **options)
        np.testing.assert_array_equal(model.embed([*TEXTS, ""], **options), expected)
    model.network.transformer.blocks[0].register_forward_hook(lambda *_: passes.append(1))
    model.embed(TEXTS[:1])
    assert len(passes) == 1


def test_an_export_gives_the_same_vectors(body):
    expected = assert_same_vectors(old_layout(body))
    np.testing.assert_allclose(
        assert_same_vectors(etude.export("old", "copy", quiet=True)), expected, atol=1e-5
    )


def test_a_module_that_cannot_be_followed_is_refused_unless_a_pooling_is_chosen(body):
    folder = old_layout(body, last="my_code.Whitening")
    with pytest.raises(etude.ModelError, match=r"my_code\.Whitening.*--pooling"):
        etude.embed(folder, TEXTS, quiet=True)
    plain = etude.embed(body, TEXTS, quiet=True)
    np.testing.assert_array_equal(etude.embed(folder, TEXTS, pooling="mean", quiet=True), plain)


@pytest.mark.hub
def test_a_published_model():
    assert_same_vectors("sentence-transformers/all-MiniLM-L6-v2")
