"""Running a model in 16 bits, against the same model in fp32."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import etude
from etude.distributed.device import inference_dtype
from etude.errors import ConfigError, ModelError
from etude.hf.backend import widened_weights
from etude.hf.backend.cache import OwnCache
from etude.model.layout import Layout

import bases
import task_rows
from support import stories, worst_relative_error, write, write_rows

HEADS = {"num_key_value_heads": 2, "head_dim": 16, "hidden_size": 64, "intermediate_size": 128}
MODELS = {
    "native": lambda: bases.small(hf.LlamaForCausalLM, tie_word_embeddings=True, **HEADS),
    "experts": lambda: bases.small(hf.MixtralForCausalLM, num_local_experts=2, **HEADS),
    "backend": lambda: bases.small(hf.GPTNeoXForCausalLM),
    "capped": lambda: bases.small(hf.Gemma2ForCausalLM, **HEADS),
    "transposed": lambda: hf.OpenAIGPTLMHeadModel(
        hf.OpenAIGPTConfig(vocab_size=bases.VOCABULARY, n_embd=32, n_layer=1, n_head=4)
    ),
    "backend-experts": lambda: bases.small(hf.GraniteMoeForCausalLM, num_local_experts=2),
}
TOKENS, LAYOUT = torch.arange(5, 12), Layout.of([4, 3], causal=True)


def load(folder="start", precision="bf16", **options):
    return etude.load(folder, device="cpu", precision=precision, quiet=True, **options)


def error(actual, expected):
    return worst_relative_error({"": torch.as_tensor(actual)}, {"": torch.as_tensor(expected)})


def is_large(weight):
    """Whether it is a matrix, and no router's."""
    return weight.ndim > 1 and min(weight.shape[-2:]) > 8


class Watch(TorchDispatchMode):
    """Notes the dtypes of all matrix products, and the shapes of all that is cast."""

    def __init__(self):
        super().__init__()
        self.products, self.cast = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm", "linear"):
            self.products.add(result.dtype)
        if name in ("_to_copy", "to") and type(result) is torch.Tensor and result.dtype != args[0].dtype:
            self.cast.add(tuple(result.shape))
        return result


def test_auto_is_16_bits_only_on_cuda(monkeypatch):
    cuda = torch.device("cuda", 0)
    assert {inference_dtype("auto", torch.device(kind)) for kind in ("cpu", "mps")} == {torch.float32}
    for has_bf16, expected in ((True, torch.bfloat16), (False, torch.float16)):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda has=has_bf16, **_: has)
        assert inference_dtype("auto", cuda) == expected
    assert inference_dtype("fp32", cuda) == torch.float32
    with pytest.raises(ConfigError, match="no precision half"):
        etude.load("a-model-that-is-never-sought", precision="half")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("saved_in", [torch.float32, torch.float16])
def test_passes_follow_fp32_and_cast_no_weight(name, saved_in, monkeypatch):
    bases.saved(MODELS[name](), dtype=saved_in)
    plain, model = load(precision="fp32").network, load()
    network = model.network
    with torch.inference_mode():
        expected = plain.logits(TOKENS, LAYOUT), plain.loss(TOKENS, LAYOUT, TOKENS).each
        widened = []
        monkeypatch.setattr(
            widened_weights, "widen", lambda w, to: widened.append(to != w.dtype and is_large(w)) or w.to(to)
        )
        with Watch() as seen:
            results = network.logits(TOKENS, LAYOUT), network.loss(TOKENS, LAYOUT, TOKENS).each
    for result, reference in zip(results, expected, strict=True):
        assert result.dtype == torch.float32
        assert 0 < error(result, reference) < 0.05
    assert torch.bfloat16 in seen.products and not any(widened)
    large = {tuple(weight.shape[-2:]) for weight in network.parameters() if is_large(weight)}
    assert not {shape[-2:] for shape in seen.cast if len(shape) > 1} & large
    assert all(weight.dtype == torch.float32 for weight in network.parameters() if weight.ndim == 1)
    assert model.embed(["The cat"], layer="all").dtype == np.float32
    assert model.generate("The cat", max_new_tokens=3, seed=1)


def test_the_backends_own_cache_gives_fp32():
    bases.saved(MODELS["backend"]())
    caches = [OwnCache(load(precision=each).network.hf_model) for each in ("bf16", "fp32")]
    with torch.inference_mode():
        narrow, plain = (cache.read([[5, 6, 7], [8]], torch.device("cpu")) for cache in caches)
    assert narrow.dtype == torch.float32
    assert 0 < error(narrow, plain) < 0.05


def test_a_stream_leaves_its_reader_outside_autocast(trained):
    model = load(trained().folder)
    options = {"max_new_tokens": 6, "temperature": 0}
    pieces = [(piece, torch.is_autocast_enabled("cpu")) for piece in model.stream("The cat", **options)]
    assert "".join(piece for piece, _ in pieces) == model.generate("The cat", **options) != ""
    assert not any(autocasts for _, autocasts in pieces)


@pytest.mark.parametrize("kind", [hf.BertForSequenceClassification, hf.GPTNeoXForSequenceClassification])
def test_a_regression_keeps_more_than_8_bits(kind):
    model = bases.small(kind, num_labels=1, problem_type="regression", pad_token_id=1)
    bases.saved(model)
    texts = stories(6)
    narrow, plain = (
        [row["prediction"] for row in load(precision=p).predict(texts)] for p in ("bf16", "fp32")
    )
    assert narrow == pytest.approx(plain, abs=0.05) and narrow != plain
    assert all(float(torch.tensor(value).bfloat16()) != value for value in narrow)


@pytest.mark.parametrize("name", ["native", "backend"])
def test_an_overflow_in_fp16_is_an_error(name):
    bases.saved(MODELS[name]())
    weights = bases.weights_in("start")
    key = next(key for key in weights if "0.mlp" in key and key.endswith(("up_proj.weight", "4h.weight")))
    bases.edit_weights("start", {key: 5e4 * weights[key]})
    text = write_rows("text.jsonl", stories(2))
    assert np.isfinite(load().embed(["The cat"])).all()
    model = load(precision="fp16")
    for run in (
        lambda: model.embed(["The cat"]),
        lambda: model.generate("The cat", temperature=0),
        lambda: etude.eval("start", "perplexity", text, precision="fp16", quiet=True),
    ):
        with pytest.raises(ModelError, match="overflow fp16"):
            run()


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter_on_a_plain_or_quantized_base(stories, quantize):
    if quantize:
        pytest.importorskip("bitsandbytes")
    bases.saved(MODELS["experts"]())
    etude.train("finetune", quiet=True, **bases.tuning(stories, model__lora__rank=2, optim__lr=0.05))
    narrow, plain = (
        load("run/adapter", each, quantize=quantize).embed(["The cat"]) for each in ("bf16", "fp32")
    )
    assert 0 < error(narrow, plain) < 0.05 < error(load(quantize=quantize).embed(["The cat"]), plain)


def test_recordings(hums):
    shape = {"model.layers": 1, "model.hidden": 32, "model.heads": 4, "model.audio.bands": 12}
    settings = shape | {"data.train": hums, "train.steps": 2, "train.device": "cpu", "out": "run"}
    etude.train("tera", quiet=True, **settings)
    narrow, plain = (etude.embed("run", hums, precision=each, quiet=True) for each in ("bf16", "fp32"))
    assert narrow.dtype == np.float32
    assert 0 < error(narrow, plain) < 0.05


def test_every_command_takes_the_option(tune, trained, command):
    run, rows = tune("classify", train__steps=5).folder, task_rows.file_of("classify", 4)
    text = write("text.txt", "The cat sees the barn.")

    def results(precision):
        def printed(*words):
            ended = command(*words, "--precision", precision)
            assert ended.returncode == 0, ended.stderr
            return ended.stdout

        printed("embed", run, text, "--output", f"{precision}.npy")
        assert printed("generate", trained().folder, "--max-new-tokens", 2)
        return (
            np.load(f"{precision}.npy"),
            list(json.loads(printed("predict", run, rows).splitlines()[0])["probabilities"].values()),
            json.loads(printed("eval", trained().folder, "perplexity", text, "--json"))["loss"],
        )

    for narrow, plain in zip(results("bf16"), results("fp32"), strict=True):
        assert 0 < error(narrow, plain) < 0.05


def test_over_two_ranks(trained):
    text = write_rows("text.jsonl", stories(3))
    split, plain = (
        etude.eval(trained().folder, "perplexity", text, tensor=tensor, precision=precision, quiet=True)[
            "loss"
        ]
        for tensor, precision in ((2, "bf16"), (1, "fp32"))
    )
    assert 1e-6 < error(split, plain) < 0.02
