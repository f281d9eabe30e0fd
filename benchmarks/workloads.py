"""The training that both sides do: the same architecture, batch, dropout, optimizer and text."""

import json
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from benchmarks.models import RANDOM_LLAMA, SMOL_CHAT

WARM_UP_STEPS = 3
MEAN_ROW = 25  # in tokens, as SST-2 has it
BANDS = 80
TRAINER, COMPILED, GROUPED, PLAIN = "Trainer", "Trainer, compiled", "Trainer, grouped", "Plain loop"
TRL, PRECOMPUTED = "TRL", "TRL, precomputed"
EPOCHS = 3  # of a round of DPO
_CHAT_PEER = TRL if find_spec("trl") else "Trainer with peft"
VARIANTS = LLAMA3_POSITIONS, BACKEND = "Llama 3 positions", "The backend"


@dataclass(frozen=True)
class Workload:
    title: str
    recipe: str
    layers: int
    hidden: int
    heads: int
    vocab_size: int
    batch_size: int
    seq_len: int
    dropout: float
    pretrained: str | None = None
    device: str = "cpu"
    precision: str = "fp32"
    peers: tuple[str, ...] = (TRAINER, COMPILED)
    steps: int = 4  # that a round times
    chats: str = "short"  # or long, or mixed
    more: dict[str, Any] = field(default_factory=dict)  # of Etude's keys, which the plain loops read too
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)  # the fields that differ in each

    @property
    def masked(self) -> bool:
        return self.recipe == "bert"

    @property
    def is_classification(self) -> bool:
        return self.recipe == "classify"

    @property
    def is_chat(self) -> bool:
        return self.recipe == "instruct"

    @property
    def unit(self) -> str:
        """What its speed is counted in. The sides may read a shared prefix a different number of times."""
        return "chats" if self.is_chat else "tokens"

    def settings(self) -> dict[str, Any]:
        """Return Etude's keys, with the optimizer set to Trainer's defaults."""
        shape = {
            "tokenizer.vocab_size": self.vocab_size,
            "model.layers": self.layers,
            "model.hidden": self.hidden,
            "model.heads": self.heads,
        }
        on_gpu = {"checkpoint.minutes": 0}
        if not self.is_chat:
            on_gpu["data.isolate_documents"] = False  # Trainer has no such thing
        if self.pretrained:
            shape = {"objective.teacher" if self.recipe == "distill" else "model.pretrained": self.pretrained}
        elif not self.vocab_size:
            del shape["tokenizer.vocab_size"]
        settings = shape | {
            "model.dropout": self.dropout,
            "data.seq_len": self.seq_len,
            "data.valid": 0,
            "train.batch_size": self.batch_size,
            "train.device": self.device,
            "train.precision": self.precision,
            "optim.name": "adamw",
            "optim.lr": 5e-5,
            "optim.betas": "[0.9, 0.999]",
            "optim.weight_decay": 0,
            "optim.warmup": 0,
            "optim.schedule": "linear",
        }
        return settings | self.more | (on_gpu if self.device == "cuda" else {})

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def flops_per_token(self) -> float:
        """Return the FLOPs of the matrix products that a token needs, forward and backward.

        Causal attention needs half of its scores, and a masked head 15% of the tokens.
        """
        blocks, attention = 12 * self.layers * self.hidden**2, 2 * self.layers * self.hidden * self.seq_len
        spared = 9 * self.hidden**2  # in the last block, for a token that the loss does not read
        if self.masked:
            return 6 * (
                blocks + attention - 0.85 * spared + 0.15 * self.hidden * (self.hidden + self.vocab_size)
            )
        return 6 * (blocks + attention / 2 + self.hidden * self.vocab_size)


_CHAT_LORA = Workload(
    "LoRA of rank 8 on SmolLM2-135M-Instruct, 8 chats a step with one system prompt of 16 words",
    "instruct",
    layers=30,
    hidden=576,
    heads=9,
    vocab_size=49152,
    batch_size=8,
    seq_len=1024,
    dropout=0.0,
    pretrained=SMOL_CHAT,
    peers=(_CHAT_PEER,),
    more={"model.lora.rank": 8},
    sizes={
        "small": {"title": "LoRA of rank 8 on SmolLM2-135M-Instruct, one chat a step", "batch_size": 1},
        "large": {
            "title": "LoRA of rank 8 on SmolLM2-135M-Instruct, 4 dialogues a step, a long system prompt",
            "batch_size": 4,
            "chats": "long",
        },
    },
)
_MINILM = Workload(
    "all-MiniLM-L6-v2, two classes, 32 rows of 25 tokens on average",
    "classify",
    layers=6,
    hidden=384,
    heads=12,
    vocab_size=30522,
    batch_size=32,
    seq_len=128,
    dropout=0.1,
    pretrained="sentence-transformers/all-MiniLM-L6-v2",
    peers=(TRAINER, COMPILED, GROUPED),
    steps=16,
)


def _task(title: str, recipe: str, model: str | None, rows: int, seq_len: int, steps: int) -> Workload:
    """Return a workload of `task_speed.py`, which takes its shape and its dropout from its model."""
    peer = "sentence-transformers" if recipe == "embedder" else TRAINER
    own = {"batch_size": rows, "seq_len": seq_len, "steps": steps, "peers": (peer,)}
    return replace(_MINILM, title=title, recipe=recipe, pretrained=model or _MINILM.pretrained, **own)


TASK_WORKLOADS = {
    "qa": _task("all-MiniLM-L6-v2, 16 questions on passages of 60 to 200 words", "qa", None, 16, 384, 8),
    "embedder": _task("all-MiniLM-L6-v2, 64 triplets of sentences", "embedder", None, 64, 256, 8),
    "seq2seq": _task(
        "t5-small, 8 dialogues with their summaries", "seq2seq", "google-t5/t5-small", 8, 512, 6
    ),
    "whisper": replace(
        _task("whisper-tiny, 4 recordings", "transcribe", "openai/whisper-tiny", 4, 1500, 4),
        more={"objective.language": "en"},
    ),
    "wav2vec2": _task(
        "wav2vec2-base, 4 recordings of 2 to 9 seconds",
        "transcribe",
        "facebook/wav2vec2-base-960h",
        4,
        1500,
        4,
    ),
}
WORKLOADS = {
    "A": Workload(
        "GPT-2 architecture, 4 layers, hidden size 256, vocabulary 8,192, 16 x 256 tokens",
        "gpt2",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=8192,
        batch_size=16,
        seq_len=256,
        dropout=0.0,
    ),
    "B": Workload(
        "BERT masked LM, 4 layers, hidden size 256, vocabulary 30,522, 32 x 128 tokens",
        "bert",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=30522,
        batch_size=32,
        seq_len=128,
        dropout=0.1,
    ),
    "C": Workload(
        "distilgpt2 fine-tuning, 4 x 256 tokens",
        "finetune",
        layers=6,
        hidden=768,
        heads=12,
        vocab_size=50257,
        batch_size=4,
        seq_len=256,
        dropout=0.1,
        pretrained="distilbert/distilgpt2",
    ),
    "D": _MINILM,
    "chat-lora": _CHAT_LORA,
    "dpo": replace(
        _CHAT_LORA,
        title="DPO with LoRA of rank 8 on SmolLM2-135M-Instruct, 4 pairs a step, three epochs",
        recipe="dpo",
        batch_size=4,
        peers=(TRL, PRECOMPUTED),
        sizes={},
    ),
    "grpo": replace(
        _CHAT_LORA,
        title="GRPO with LoRA of rank 8 on SmolLM2-135M-Instruct, 4 groups of 8 answers of up to 48 tokens",
        recipe="grpo",
        batch_size=32,
        peers=(TRL,),
        steps=1,
        more=_CHAT_LORA.more
        | {
            "objective.group_size": 8,
            "objective.max_new_tokens": 48,
            "objective.reward": "benchmarks.post_training:spaces",
            "objective.reward_cut_answers": True,  # as TRL does
        },
        sizes={},
    ),
    **TASK_WORKLOADS,
    "electra": Workload(
        "ELECTRA, 4 layers, hidden size 256 (the generator's 64), vocabulary 30,522, 32 x 128 tokens",
        "electra",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=30522,
        batch_size=32,
        seq_len=128,
        dropout=0.1,
        peers=(PLAIN,),
        more={"model.embedding_size": 128, "objective.generator_width": 0.25},
    ),
    "distill": Workload(
        "distilgpt2 distilled into two of its layers, 4 x 128 tokens",
        "distill",
        layers=2,
        hidden=768,
        heads=12,
        vocab_size=50257,
        batch_size=4,
        seq_len=128,
        dropout=0.1,
        pretrained="distilbert/distilgpt2",
        peers=(PLAIN,),
        more={
            "model.layers": 2,
            "objective.temperature": 2,
            "objective.task_weight": 0.6,
            "objective.kl_weight": 0.4,
        },
    ),
    "speech": Workload(
        "TERA, 3 layers, hidden size 768, 4 utterances of 100 to 400 frames",
        "tera",
        layers=3,
        hidden=768,
        heads=12,
        vocab_size=0,
        batch_size=4,
        seq_len=400,
        dropout=0.1,
        peers=(PLAIN,),
        steps=12,
        more={"model.audio.features": "precomputed", "model.audio.bands": BANDS, "model.audio.stack": 1},
    ),
    "llama": Workload(
        "Llama, 4 layers, hidden size 256, 4 heads, 2 key-value heads, vocabulary 8,192, 16 x 256 tokens",
        "gpt",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=8192,
        batch_size=16,
        seq_len=256,
        dropout=0.0,
        peers=(PLAIN,),
        more={"model.family": "llama", "model.kv_heads": 2, "model.ffn": 704, "model.init": "classic"},
    ),
    "lora": Workload(
        "LoRA of rank 8 on SmolLM2-135M, 2 x 256 tokens",
        "finetune",
        layers=30,
        hidden=576,
        heads=9,
        vocab_size=49152,
        batch_size=2,
        seq_len=256,
        dropout=0.0,
        pretrained="HuggingFaceTB/SmolLM2-135M",
        peers=VARIANTS,
        more={"model.lora.rank": 8},
    ),
    "gpt2": Workload(
        "GPT-2 124M on rows of 1,024 tokens",
        "gpt2",
        layers=12,
        hidden=768,
        heads=12,
        vocab_size=50257,
        batch_size=32,
        seq_len=1024,
        dropout=0.0,
        device="cuda",
        steps=20,
    ),
    "bert": Workload(
        "BERT-base masked LM on rows of 512 tokens",
        "bert",
        layers=12,
        hidden=768,
        heads=12,
        vocab_size=30522,
        batch_size=64,
        seq_len=512,
        dropout=0.1,
        device="cuda",
        steps=20,
    ),
    "llama-lora": Workload(
        "LoRA of rank 8 on Llama 3.2 1B's shape, on chats of mixed lengths",
        "instruct",
        layers=16,
        hidden=2048,
        heads=32,
        vocab_size=128256,
        batch_size=16,
        seq_len=1024,
        dropout=0.0,
        pretrained=RANDOM_LLAMA,
        device="cuda",
        peers=(_CHAT_PEER,),
        steps=20,
        chats="mixed",
        more={"model.lora.rank": 8},
    ),
}
