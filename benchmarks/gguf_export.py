"""Whether llama.cpp runs a model's GGUF export as Etude runs the model.

    python -m benchmarks.gguf_export MODEL ... --text english.txt chinese.txt russian.txt

Token ids are compared on every text. The prompts and the perplexity come from the end of the first. It exits
with status 1 if ids or greedy texts differ, a chat does not stop, or `q8_0` is off by more than 1%.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import etude
from benchmarks import llama_programs as llama
from etude.data.chat.template import is_chat_model
from etude.model.layout import Layout

_TOKENIZED_CHARACTERS, _SCORED_CHARACTERS = 200_000, 12_000
_CHUNK, _NEW_TOKENS, _PROMPTS = 128, 40, 5
_QUESTIONS = ("What is the capital of France?", "Who wrote Emma?", "How far is the Moon?")
_MAX_PERPLEXITY_GAP, _MIN_COSINE = 0.01, 0.999


def compare(name: str, texts: dict[str, str], scratch: Path) -> list[tuple[str, bool]]:
    """Return each finding, with whether it is as it should be."""
    # A run keeps its final model in its base's dtype. With a dtype, every export takes the unrounded weights.
    unrounded = etude.export(name, scratch / "hf", dtype="fp32", quiet=True)
    model = etude.load(unrounded, device="cpu", precision="fp32", quiet=True)
    exact, small = (
        Path(etude.export(name, scratch / dtype, format="gguf", dtype=dtype, quiet=True))
        for dtype in ("fp32", "q8_0")
    )
    findings = []
    for file, text in texts.items():
        ours = model.tokenizer.encode(text[:_TOKENIZED_CHARACTERS])
        same = ours == llama.token_ids(exact, text[:_TOKENIZED_CHARACTERS])
        findings.append((f"{len(ours):,} token ids of {file} {'are equal' if same else 'differ'}", same))
    sample = next(iter(texts.values()))[-_SCORED_CHARACTERS:].strip()
    prompts = [line.strip()[:60].strip() for line in sample.splitlines() if len(line.split()) > 5][:_PROMPTS]
    if model.network.kind != "causal":
        return findings + [_compare_vectors(model, folder, prompts) for folder in (exact, small)]
    with llama.serve(exact) as ask:
        findings.append(_compare_greedy_texts(model, ask, prompts))
        if is_chat_model(model.tokenizer):
            findings.append(_compare_chats(model, ask))
    ours, theirs = _perplexity(model, sample), llama.perplexity(small, sample, _CHUNK)
    gap = theirs / ours - 1
    finding = f"perplexity {ours:.3f} in Etude, and {theirs:.3f} from q8_0 ({gap:+.2%})"
    return [*findings, (finding, abs(gap) <= _MAX_PERPLEXITY_GAP)]


def _compare_greedy_texts(model: etude.Model, ask: llama.Request, prompts: list[str]) -> tuple[str, bool]:
    ours = model.generate(prompts, temperature=0, max_new_tokens=_NEW_TOKENS, chat=False)
    theirs = [ask("/completion", prompt=each, temperature=0, n_predict=_NEW_TOKENS) for each in prompts]
    equal = sum(own == other["content"] for own, other in zip(ours, theirs, strict=True))
    return f"{equal} of {len(prompts)} greedy texts are equal", equal == len(prompts)


def _compare_chats(model: etude.Model, ask: llama.Request) -> tuple[str, bool]:
    good = 0
    for question in _QUESTIONS:
        messages = [{"role": "user", "content": question}]
        [theirs] = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)["choices"]
        ours = model.generate(messages, temperature=0, max_new_tokens=200)
        good += theirs["finish_reason"] == "stop" and theirs["message"]["content"] == ours
    return f"{good} of {len(_QUESTIONS)} answers are equal and stop at their end", good == len(_QUESTIONS)


def _compare_vectors(model: etude.Model, folder: Path, texts: list[str]) -> tuple[str, bool]:
    with llama.serve(folder, "--embeddings") as ask:
        theirs = np.array([each["embedding"] for each in ask("/v1/embeddings", input=texts)["data"]])
    cosine = (model.embed(texts, normalize=True) * theirs).sum(axis=1).min()
    return f"the least cosine of Etude's vectors with {folder.name}'s is {cosine:.6f}", cosine >= _MIN_COSINE


@torch.no_grad()
def _perplexity(model: etude.Model, text: str) -> float:
    """Score the tokens that `llama-perplexity` does. It begins each chunk with any start token."""
    ids, opening, losses = model.tokenizer.encode(text), model.tokenizer.affixes[0], []
    layout = Layout(1, _CHUNK, torch.arange(_CHUNK), True)
    for start in range(0, len(ids) - _CHUNK + 1, _CHUNK):
        chunk = opening + ids[start + len(opening) : start + _CHUNK]
        logits = model.language_model.logits(torch.tensor(chunk), layout)
        targets = torch.tensor(chunk[_CHUNK // 2 + 1 :])
        losses.append(torch.nn.functional.cross_entropy(logits[_CHUNK // 2 : -1], targets).item())
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--text", nargs="+", type=Path, required=True, help="files in UTF-8")
    options = parser.parse_args()
    texts, all_good = {path.name: path.read_text(encoding="utf-8-sig") for path in options.text}, True
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            for finding, is_good in compare(name, texts, Path(scratch)):
                print(f"{name}: {finding}{'' if is_good else '  <-- wrong'}", flush=True)
                all_good &= is_good
    sys.exit(0 if all_good else 1)


if __name__ == "__main__":
    main()
