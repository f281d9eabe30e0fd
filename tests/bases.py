"""Tiny `transformers` models with their own tokenizers, as folders to start from."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import etude

import support

SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
VOCABULARY = 320
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def byte_level(kind=hf.GPT2Tokenizer):
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(support.stories(30), 300, special_tokens=_SPECIAL, show_progress=False)
    model = json.loads(learner.to_str())["model"]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), **roles)


def word_pieces():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*special, "the", "The", "near", ".", *support.ANIMALS, *support.VERBS, *support.PLACES]
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(dict.fromkeys(words))})


def saved(model, tokenizer=None, folder="start", dtype=torch.float32):
    """The model with weights that hide nothing, which it has also written to the folder."""
    support.randomise(model).to(dtype).save_pretrained(folder)
    (tokenizer or byte_level()).save_pretrained(folder)
    return model.float().eval()


def small(kind, **options):
    ids = {"bos_token_id": 0, "eos_token_id": 2}
    return kind(kind.config_class(**SMALL | ids | {"vocab_size": VOCABULARY} | options))


def multimodal(name):
    text = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 8}
    text |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    if name == "gemma3":
        vision = SMALL | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        return hf.Gemma3ForConditionalGeneration(config)
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    rope = {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    config = hf.Qwen3_5Config(text_config=text | {"rope_parameters": rope}, vision_config=vision)
    return hf.Qwen3_5ForConditionalGeneration(config)


def json_in(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps((json_in(path) if Path(path).exists() else {}) | changes))


def weights_in(folder):
    return load_file(Path(folder, "model.safetensors"))


def edit_weights(folder, changes):
    """A name with None is removed."""
    weights = {
        name: value.clone() for name, value in (weights_in(folder) | changes).items() if value is not None
    }
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def tuning(stories, **changes):
    """Settings for a few steps from the folder `start`. Two underscores in a key stand for a dot."""
    settings = {"model.pretrained": "start", "data.train": stories, "data.seq_len": 32, "out": "run"}
    settings |= {"train.steps": 2, "train.batch_size": 2, "train.device": "cpu", "optim.lr": 1e-2}
    settings |= {"eval.every": 0, "eval.max_batches": 1}
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def last_network(run):
    """The network of a run's last checkpoint, as it was trained."""
    return etude.load(support.find_checkpoint(run), device="cpu", quiet=True).network
