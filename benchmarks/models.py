"""The speed benchmark's models. Every side reads one local folder, so that none waits for a network."""

import os
from pathlib import Path

from benchmarks.process import in_own_process
from benchmarks.rows import english_words

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_LLAMA, TINY_LLAMA, RANDOM_ADAPTER = "random-llama", "tiny-llama", "random-adapter"
_LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_TINY = {
    "vocab_size": 4096,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # so that what it predicts depends on what it reads
}
_SHAPES = {RANDOM_LLAMA: _LLAMA_3_2_1B, TINY_LLAMA: _LLAMA_3_2_1B | _TINY}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def fetch_model(name: str, scratch: Path) -> Path:
    """Return a model's folder. One from the hub is downloaded, and a random one written under `scratch`."""
    if name in _SHAPES:
        in_own_process(_write_random_llama, name, scratch / name)
        return scratch / name
    if name == RANDOM_ADAPTER:
        in_own_process(_write_random_adapter, fetch_model(SMOL_CHAT, scratch), scratch / name)
        return scratch / name
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download, utils

    utils.disable_progress_bars()
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model*.safetensors"]))


def _write_random_adapter(base: Path, folder: Path) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # or importing peft may fetch a kernel
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(str(base)), lora).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _write_random_llama(name: str, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    shape, bpe = _SHAPES[name], tokenizers.ByteLevelBPETokenizer()
    special = {"pad_token": "<|pad|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    text = " ".join(english_words())
    bpe.train_from_iterator(
        [text], shape["vocab_size"], show_progress=False, special_tokens=[*special.values()]
    )
    folder.mkdir()
    vocab, merges = tokenizers.models.BPE.read_file(*bpe.save_model(str(folder)))
    vocab |= {f"_{id_}": id_ for id_ in range(len(vocab), shape["vocab_size"])}  # every id has to decode
    transformers.GPT2Tokenizer(
        vocab, merges, unk_token=None, chat_template=_CHAT_TEMPLATE, **special
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **shape, **{f"{role}_id": vocab[token] for role, token in special.items()}
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
