"""What only CUDA does, and that the host does not wait there: 16-bit inference, experts and checkpoints."""

import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import transformers as hf

import etude
from etude.hf.families.registry import FAMILIES
from etude.inference.pooling import POOLINGS, PooledTokens, pool
from etude.model import experts, masks
from etude.model.layout import Layout
from etude.ops import grouped
from etude.runs import host_copy
from etude.tasks import base as tasks

import bases
import support
from support import assert_same_bytes, load_tensors, randomise, series, train, worst_relative_error

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@contextmanager
def counting_waits():
    """Yield a list that, once the block ends, has an entry for each time that it waited for the device."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [(each.filename, each.lineno) for each in caught if "synchronizing CUDA" in str(each.message)]


def need_ampere():
    if torch.cuda.get_device_capability(CUDA) < (8, 0):
        pytest.skip("needs a card from Ampere on")


@pytest.mark.parametrize("frozen", [None, torch.float16])
@pytest.mark.parametrize(("family", "capacity"), [("llama", 0), ("gpt2", 0.6)])
def test_grouped_experts_follow_the_loop_without_a_wait(family, capacity, frozen, monkeypatch):
    has_kernel = torch.cuda.get_device_capability(CUDA)[0] in (9, 10)  # other cards take the loop
    sizes = {"vocab_size": 9, "max_positions": 256, "layers": 1, "hidden": 64, "heads": 2, "ffn": 136}
    config = replace(FAMILIES[family].make_architecture(**sizes, experts=5), expert_capacity=capacity)
    mlp, x = randomise(experts.SparseMLP(config)), torch.randn(301, 64, generator=torch.manual_seed(0))
    x[:, 0], mlp.router.weight.detach()[:, 0] = 1, torch.tensor([0, -9, 0, 0, 0])  # expert 1 is idle
    if frozen:
        mlp.experts.requires_grad_(False).to(frozen)
    mlp, x, layout = mlp.to(CUDA), x.to(CUDA).requires_grad_(), Layout.of([200, 101], causal=True).to(CUDA)
    leaves = {"x": x} | {name: each for name, each in mlp.named_parameters() if each.requires_grad}

    def run():
        garbage = [torch.full((2**18,), torch.nan, device=CUDA) for _ in range(16)]
        del garbage  # for the allocator to hand out again
        with torch.autocast("cuda", torch.bfloat16):
            output = mlp(x, layout)[0].float()
        grads = torch.autograd.grad(output, list(leaves.values()), x.detach().flip(0))
        return dict(zip(leaves, grads, strict=True)) | {"output": output.detach()}

    assert grouped._grouped_works(CUDA) == has_kernel
    with counting_waits() as waits:
        tuned = run()
    monkeypatch.setattr(grouped, "_grouped_works", lambda _: False)
    with counting_waits() as waits_of_loop:
        plain = run()
    assert (len(waits), len(waits_of_loop)) == (0 if has_kernel else 1, 1), waits + waits_of_loop
    assert all(value.isfinite().all() for value in tuned.values())
    assert worst_relative_error(tuned, plain) < 0.02
    assert not any(grad[1].any() for name, grad in tuned.items() if name.startswith("experts"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [hf.LlamaForCausalLM, hf.GPTNeoXForCausalLM, hf.GraniteMoeForCausalLM])
def test_logits_from_16_bits_are_not_rounded(kind, precision):
    need_ampere()
    bases.saved(bases.small(kind))
    tokens, layout = torch.arange(5, 12), Layout.of([4, 3], causal=True)

    def results(device, precision):
        network = etude.load("start", device=device, precision=precision, quiet=True).network
        inputs = tokens.to(network.device), layout.to(network.device)
        with torch.no_grad():
            return {
                "logits": network.logits(*inputs).cpu(),
                "losses": network.loss(*inputs, inputs[0]).each.cpu(),
            }

    narrow = results("cuda", precision)
    assert 0 < worst_relative_error(narrow, results("cpu", "fp32")) < 0.05
    assert (narrow["logits"].half().float() != narrow["logits"]).float().mean() > 0.9
    plain = torch.nn.functional.cross_entropy(narrow["logits"], tokens, reduction="none")
    torch.testing.assert_close(narrow["losses"], plain, atol=1e-4, rtol=0)


def test_embed_and_predict_attend_without_padding_and_wait_once(tune, monkeypatch):
    need_ampere()
    model, texts = etude.load(tune("classify", train__steps=2), quiet=True), support.stories(40)
    calls, attend = [], masks.attend_varlen
    monkeypatch.setattr(masks, "attend_varlen", lambda *inputs: calls.append(1) or attend(*inputs))
    monkeypatch.setitem(tasks._TOKENS, "cuda", 512)
    for run in (model.embed, model.predict):
        run(texts)  # which tries the kernels
        calls.clear()
        with counting_waits() as waits:
            run(texts)
        assert len(waits) == 1, waits
        assert len(calls) > model.network.architecture.layers


def test_each_pooling_equals_the_cpus():
    states, tokens = torch.randn(12, 2, 8), PooledTokens.of([6, 1, 5], skipped=2)
    on_gpu = pool(states.to(CUDA), tokens.to(CUDA), list(POOLINGS))
    torch.testing.assert_close(on_gpu.cpu(), pool(states, tokens, list(POOLINGS)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_frozen_base_takes_16_bits_and_loses_nothing(stories, dtype, monkeypatch):
    bases.saved(bases.small(hf.LlamaForCausalLM, tie_word_embeddings=True), dtype=dtype)
    settings = bases.tuning(stories, model__lora__rank=2, train__steps=4, log__every=1, checkpoint__every=1)
    on_cpu, held = train(settings | {"out": "cpu", "train.precision": "fp32"}, "finetune"), set()

    def note(run):
        held.update(
            each.dtype for each in run.network.parameters() if each.ndim == 2 and not each.requires_grad
        )

    settings |= {"train.device": "cuda", "train.precision": "bf16", "train.deterministic": True}
    settings |= support.after_each_step(monkeypatch, note)
    train(settings | {"train.stop_at": 2}, "finetune")
    resumed = train(settings, "finetune")
    assert held == {torch.bfloat16}
    assert_same_bytes(resumed, train(settings | {"out": "whole"}, "finetune"))
    assert series(resumed, "train/loss") == pytest.approx(series(on_cpu, "train/loss"), rel=0.02)
    saved, expected = (load_tensors(run, "weights") for run in (resumed, on_cpu))
    assert all(torch.equal(saved[name], expected[name]) for name in expected if "lora" not in name)
    key = "model.embed_tokens.weight"
    assert torch.equal(bases.weights_in("run/model")[key], bases.weights_in("start")[key])


def test_a_checkpoint_holds_its_own_step_while_training_goes_on(tiny, monkeypatch):
    """Through so small a buffer, the copy is still under way when the next update is ready."""
    monkeypatch.setattr(host_copy, "_PINNED_BYTES", 1000)
    live = {}

    def note(run):
        live[run.step] = {
            f"model.{name}": each.detach().cpu() for name, each in run.network.named_parameters()
        }

    settings = {"train.device": "cuda", "train.steps": 3, "checkpoint.every": 1, "checkpoint.keep": 0}
    run = train(tiny | settings | support.after_each_step(monkeypatch, note))
    for step in (1, 2, 3):
        torch.testing.assert_close(load_tensors(run, "weights", step), live[step], rtol=0, atol=0)
