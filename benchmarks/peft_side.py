"""QLoRA as `peft` and `bitsandbytes` do it, in a plain loop: `python -m benchmarks.peft_side JOB_JSON`."""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from etude.ops.storage import import_bitsandbytes

Example = tuple[list[int], int]  # the tokens, and how many of the first are not scored


def load_in_nf4(name: str, lean: bool = False) -> Any:
    """Load a model to compute in fp32, as Etude does on a CPU, or if `lean` in bf16 with smaller scales."""
    import_bitsandbytes()  # which keeps it from fetching a kernel
    dtype = torch.bfloat16 if lean else torch.float32
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=lean,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or scoring would repack the weights, which ends training
    return model if lean else peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)


def add_lora(model: Any, rank: int) -> Any:
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def read_chats(path: Path, name: str) -> list[Example]:
    """Score each row's answer, up to and with the token that ends it."""
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(name), []
    for line in path.read_text(encoding="utf-8").splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        examples.append((ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1], len(prompt)))
    return examples


def summed_loss(model: Any, example: Example) -> torch.Tensor:
    ids, unscored = torch.tensor([example[0]]), example[1]
    logits = model(input_ids=ids[:, :-1], logits_to_keep=ids.size(1) - unscored, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0].float(), ids[0, unscored:], reduction="sum")


def count_targets(examples: list[Example]) -> int:
    return sum(len(ids) - unscored for ids, unscored in examples)


@torch.no_grad()
def score(model: Any, examples: list[Example]) -> float:
    model.eval()
    return sum(float(summed_loss(model, example)) for example in examples) / count_targets(examples)


def train(model: Any, examples: list[Example], batch_size: int, rates: list[float]) -> None:
    """Train on the rows in order at each step's learning rate, one at a time, so that nothing is padded."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.01)
    model.train()
    for start, lr in zip(range(0, len(examples), batch_size), rates, strict=True):
        optimizer.param_groups[0]["lr"] = lr
        batch = examples[start : start + batch_size]
        for example in batch:
            (summed_loss(model, example) / count_targets(batch)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def train_on_noise(model: str, rank: int, tokens: int, steps: int, lean: bool, out: str) -> None:
    """Take some steps with activation checkpointing, and save the adapter. Nothing is merged."""
    base = load_in_nf4(model, lean)
    base.activation_checkpointing_enable()
    tuned = add_lora(base, rank)
    rows = torch.randint(base.config.vocab_size, (steps, tokens + 1)).tolist()
    train(tuned, [(row, 1) for row in rows], 1, [1e-4] * steps)
    tuned.save_pretrained(out)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    train_on_noise(**json.loads(sys.argv[1]))
