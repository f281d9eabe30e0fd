"""The classic character recipe for CPUs, as nanoGPT describes it, on a `transformers` model.

Prints the seconds of its steps alone, and its held-out bits per byte.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

STEPS, WARM_UP, BATCH_SIZE, CONTEXT = 2000, 100, 12, 64


def learning_rate(step: int) -> float:
    if step < WARM_UP:
        return 1e-3 * (step + 1) / WARM_UP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP))) / 2


def text_in(folder: Path) -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(folder.iterdir()))


def main(train_text: str, test_text: str) -> None:
    torch.manual_seed(0)
    ids = {character: index for index, character in enumerate(sorted(set(train_text + test_text)))}
    train = torch.tensor([ids[character] for character in train_text])
    test = torch.tensor([ids[character] for character in train_text[-1] + test_text])
    config = transformers.GPT2Config(
        vocab_size=len(ids),
        n_positions=CONTEXT,
        n_layer=4,
        n_head=4,
        n_embd=128,
        activation_function="gelu",
        embd_pdrop=0,
        resid_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    weights = [parameter for name, parameter in model.named_parameters() if not name.endswith("bias")]
    model.requires_grad_(False)  # the recipe has no biases, so they stay at zero
    groups = [
        {"params": [p.requires_grad_() for p in weights if p.ndim == n], "weight_decay": 0.1 * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def losses(windows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none"
        )

    started = time.perf_counter()
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        starts = torch.randint(len(train) - CONTEXT, (BATCH_SIZE, 1))
        losses(train[starts + torch.arange(CONTEXT + 1)]).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        windows = test.unfold(0, CONTEXT + 1, CONTEXT)
        rest = [test[None, len(windows) * CONTEXT :]] if (len(test) - 1) % CONTEXT else []
        nats = sum(float(losses(batch).sum()) for batch in (*windows.split(64), *rest))
    print(json.dumps({"seconds": seconds, "bits_per_byte": nats / math.log(2) / len(test_text.encode())}))


if __name__ == "__main__":
    main(*(text_in(Path(name)) for name in sys.argv[1:3]))
