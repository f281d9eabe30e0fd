"""One workload as the plain loop over `transformers` modules that a user would write for it."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform
from transformers.models.whisper.modeling_whisper import sinusoids

from benchmarks.made_up_data import read_blocks
from benchmarks.turns import end_turn
from benchmarks.workloads import BANDS, Workload

Step = Callable[[], tuple[Tensor, int]]  # the loss of a new batch, and its tokens
_CHOSEN, _SPAN = 0.15, 7


def batches(workload: Workload, store: str) -> Callable[[], Tensor]:
    blocks = torch.from_numpy(read_blocks(store, workload.seq_len))
    return lambda: blocks[torch.randint(len(blocks), (workload.batch_size,))]


def encoder_shape(workload: Workload, scale: float = 1.0) -> dict[str, float]:
    return {
        "max_position_embeddings": workload.seq_len,
        "num_hidden_layers": workload.layers,
        "hidden_size": round(scale * workload.hidden),
        "intermediate_size": round(scale * 4 * workload.hidden),
        "num_attention_heads": round(scale * workload.heads),
        "hidden_dropout_prob": workload.dropout,
        "attention_probs_dropout_prob": workload.dropout,
    }


def electra(workload: Workload, store: str) -> tuple[nn.Module, Step]:
    """As in the original, the generator's head runs only on the chosen tokens."""
    tables = {"vocab_size": workload.vocab_size, "embedding_size": workload.more["model.embedding_size"]}
    small = encoder_shape(workload, workload.more["objective.generator_width"])
    generator = transformers.ElectraForMaskedLM(transformers.ElectraConfig(**tables, **small))
    discriminator = transformers.ElectraForPreTraining(
        transformers.ElectraConfig(**tables, **encoder_shape(workload))
    )
    discriminator.electra.embeddings = generator.electra.embeddings
    batch = batches(workload, store)
    mask_id = transformers.AutoTokenizer.from_pretrained(Path(store).parent).mask_token_id

    def step() -> tuple[Tensor, int]:
        tokens = batch()
        chosen = torch.rand(tokens.shape).argsort(dim=1) < round(_CHOSEN * workload.seq_len)
        masked = tokens.masked_fill(chosen & (torch.rand(tokens.shape) < 0.85), mask_id)
        hidden = generator.electra(masked).last_hidden_state[chosen]
        logits = generator.generator_lm_head(generator.generator_predictions(hidden))
        with torch.no_grad():  # `multinomial` would be several times slower
            below = logits.float().softmax(dim=1).cumsum(dim=1)
            samples = torch.searchsorted(below, torch.rand(len(below), 1) * below[:, -1:])
        corrupted = tokens.masked_scatter(chosen, samples)
        judged = discriminator(corrupted, labels=corrupted != tokens).loss
        return F.cross_entropy(logits, tokens[chosen]) + 50 * judged, tokens.numel()

    return nn.ModuleList([generator, discriminator]), step


def distill(workload: Workload, store: str) -> tuple[nn.Module, Step]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    teacher = load(workload.pretrained, use_cache=False).eval()
    student = load(workload.pretrained, use_cache=False, num_hidden_layers=workload.layers)
    batch, options = batches(workload, store), workload.more
    temperature = options["objective.temperature"]

    def step() -> tuple[Tensor, int]:
        tokens = batch()
        with torch.no_grad():
            taught = (teacher(tokens).logits.flatten(0, 1) / temperature).softmax(dim=1)
        output = student(tokens, labels=tokens)
        own = (output.logits.flatten(0, 1) / temperature).log_softmax(dim=1)
        apart = temperature**2 * F.kl_div(own, taught, reduction="batchmean")
        loss = options["objective.task_weight"] * output.loss + options["objective.kl_weight"] * apart
        return loss, tokens.numel()

    return student, step


def tera(workload: Workload, store: str) -> tuple[nn.Module, Step]:
    """Like Etude, it batches utterances of similar lengths."""
    config = transformers.BertConfig(vocab_size=1, **encoder_shape(workload))
    projection, encoder = nn.Linear(BANDS, workload.hidden), transformers.BertModel(config, False)
    head = nn.Sequential(BertPredictionHeadTransform(config), nn.Linear(workload.hidden, BANDS))
    embedding = encoder.embeddings.position_embeddings.weight.requires_grad_(False)
    embedding.copy_(sinusoids(workload.seq_len, workload.hidden))
    utterances = sorted((torch.from_numpy(np.load(path)) for path in Path(store).glob("*.npy")), key=len)
    draw = np.random.default_rng(0)

    def step() -> tuple[Tensor, int]:
        first = draw.integers(len(utterances) - workload.batch_size)
        chosen = utterances[first : first + workload.batch_size]
        clean, lengths = nn.utils.rnn.pad_sequence(chosen, batch_first=True), [len(own) for own in chosen]
        altered = torch.zeros(clean.shape, dtype=torch.bool)
        for row, length in zip(altered, lengths, strict=True):
            starts = draw.integers(length - _SPAN, size=(round(_CHOSEN * length / _SPAN), 1))
            row[starts + np.arange(_SPAN)] = True
            height = draw.integers(BANDS // 5 + 1)
            row[:length, (lowest := draw.integers(BANDS - height + 1)) : lowest + height] = True
        real = torch.arange(clean.size(1)) < torch.tensor(lengths)[:, None]
        states = encoder(inputs_embeds=projection(clean.masked_fill(altered, 0)), attention_mask=real)
        return F.l1_loss(head(states.last_hidden_state)[altered], clean[altered]), sum(lengths)

    return nn.ModuleList([projection, encoder, head]), step


def llama(workload: Workload, store: str) -> tuple[nn.Module, Step]:
    config = transformers.LlamaConfig(
        vocab_size=workload.vocab_size,
        num_hidden_layers=workload.layers,
        hidden_size=workload.hidden,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.more["model.kv_heads"],
        intermediate_size=workload.more["model.ffn"],
        use_cache=False,
    )
    model, batch = transformers.LlamaForCausalLM(config), batches(workload, store)

    def step() -> tuple[Tensor, int]:
        tokens = batch()
        return model(tokens, labels=tokens).loss, tokens.numel()

    return model, step


def main(workload: Workload, store: str, steps: int, out: Path) -> None:
    build = {"electra": electra, "distill": distill, "tera": tera, "gpt": llama}[workload.recipe]
    model, step = build(workload, store)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, weight_decay=0, fused=True)
    end_turn(0)
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=workload.precision == "bf16"):
            loss, tokens = step()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_turn(tokens)
    out.mkdir()
    torch.save(model.state_dict(), out / "model.pt")


if __name__ == "__main__":
    described, store, steps, out = sys.argv[1:]
    main(Workload(**json.loads(described)), store, int(steps), Path(out))
