"""Every causal and masked architecture in `transformers` trains with that library's loss, or is refused.

`python tests/hf/test_backend_architectures.py` prints each one's outcome, and the counts for the docs.
"""

import copy
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from transformers.models.auto import modeling_auto

import etude
from etude.hf.backend.miniature import ORDINARY_TOKENS, shrink_config
from etude.model.networks import TokenPredictor

sys.path.insert(0, str(Path(__file__).parents[1]))  # for when it is run as a program

import support
from bases import VOCABULARY, byte_level, saved

CLASSES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
CASES = [(kind, name) for kind, classes in CLASSES.items() for name in classes]
MOST_PARAMETERS = 2**25
SETTINGS = {"model.pretrained": "start", "model.family": "transformers", "data.train": "text.jsonl"}
SETTINGS |= {"data.seq_len": 16, "train.steps": 2, "train.batch_size": 2, "train.device": "cpu", "out": "run"}
SETTINGS |= {"optim.lr": 1e-3, "eval.every": 0, "eval.max_batches": 1, "log.every": 1}
SETTINGS |= {"model.balance_weight": 0.0, "model.z_loss_weight": 0.0}
SETTINGS |= {"train.precision": "fp32"}  # as the reference's: on some CPUs the default is bf16
NOT_SHRUNK = "could not be shrunk"


@cache
def tokenizer(kind):
    return byte_level(hf.RobertaTokenizer if kind == "masked" else hf.GPT2Tokenizer)


def with_sizes(config):
    """The config with the sizes that some classes have no default for, and one thin layer in each tower."""
    sizes = {"head_dim": 64, "num_key_value_heads": config.get("num_attention_heads")}
    if any(config.get(name, 0) is None for name in ("vocab_size", "num_experts_per_tok")):
        sizes |= {"vocab_size": 64, "pad_token_id": 1, "mask_token_id": 4, "n_shared_experts": 1}
        sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
    for name, tower in config.items():
        if re.search("vision|audio", name) and isinstance(tower, dict):
            tower |= dict.fromkeys(tower.keys() & {"num_hidden_layers", "depth", "num_blocks"}, 1)
            tower |= dict.fromkeys(tower.keys() & {"intermediate_size", "mlp_dim"}, 16)
    sizes |= {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 256}
    sizes |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
    if config.get("text_config"):
        config["text_config"] = with_sizes(config["text_config"])
    return config | {name: size for name, size in sizes.items() if config.get(name, 0) is None}


def without_chance(section):
    """The config with a vocabulary for the tokenizer, and with nothing drawn at random in training."""
    for name, value in section.items():
        if isinstance(value, dict):
            without_chance(value)
        elif isinstance(value, float) and re.search("drop|jitter|noise", name):
            section[name] = 0.0
        elif type(value) is int and "vocab" in str(name) and value >= ORDINARY_TOKENS.stop:
            section[name] += VOCABULARY - ORDINARY_TOKENS.stop
    return section


def with_few_layers(config):
    """The config with only as many layers as it takes to have one of each kind."""
    config = copy.deepcopy(config)
    text = config.get("text_config") or config
    field = next((n for n in ("num_hidden_layers", "n_layer", "n_layers", "num_layers") if n in text), None)
    fields = [field] if field else [name for name in text if re.fullmatch("(num_)?decoder_layers", name)]
    layers = text[fields[0]]
    lists = {name: value for name, value in text.items() if isinstance(value, list) and len(value) == layers}
    firsts = [value.index(each) for value in lists.values() for each in value if isinstance(each, str)]
    kept = min(layers, 1 + max(1, text.get("first_k_dense_replace") or 0, *firsts))
    text |= {name: value[:kept] for name, value in lists.items()} | dict.fromkeys(fields, kept)
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = 0
    if by_layer := text.get("per_layer_config"):
        text["per_layer_config"] = {index: each for index, each in by_layer.items() if int(index) < kept}
    return config


def build_tiny(kind, name):
    """A tiny model that `transformers` runs, written to `start`; or else the error that it last met."""
    auto = hf.AutoModelForCausalLM if kind == "causal" else hf.AutoModelForMaskedLM
    failures = []
    for cut, heads in product((with_few_layers, copy.deepcopy), (2, 4)):
        try:
            config = without_chance(shrink_config(with_sizes(hf.CONFIG_MAPPING[name]().to_dict()), heads, 4))
            if kind == "causal":
                config |= dict.fromkeys(config.keys() & {"is_decoder", "causal"}, True)
            config = hf.CONFIG_MAPPING[name].from_dict(cut(config))
            with torch.device("meta"):
                assert auto.from_config(copy.deepcopy(config)).num_parameters() < MOST_PARAMETERS, "too large"
            model = saved(auto.from_config(config, dtype=torch.float32), tokenizer(kind))
            logits_alone(model, torch.arange(5, 21)).sum().backward()
            assert gradient_norm(model).isfinite(), "its own gradient is not finite"
            return model
        except Exception as error:
            failures.append(error)
    return failures[0]


def logits_alone(model, tokens):
    options = {"use_cache": False} if getattr(model.config.get_text_config(), "use_cache", False) else {}
    return model(input_ids=tokens[None], attention_mask=torch.ones_like(tokens)[None], **options).logits[0]


def gradient_norm(model):
    return torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])


def their_loss(model, tokens, layout, targets, scored):
    lengths = [layout.width] * layout.rows if layout.bounds is None else np.diff(layout.bounds).tolist()
    logits = torch.cat([logits_alone(model, document) for document in tokens.split(lengths)])
    return F.cross_entropy((logits if scored is None else logits[scored]).float(), targets)


def examine(kind, name):
    """Train the architecture, check it against `transformers`, and return the outcome and its details."""
    theirs, steps, loss = build_tiny(kind, name), [], TokenPredictor.loss
    if isinstance(theirs, Exception):
        return NOT_SHRUNK, [str(theirs).strip().partition("\n")[0][:150]]

    frozen = set()

    def recording(network, tokens, layout, targets, scored=None, memory=None):
        if network.training:
            frozen.update(key for key, each in network.model.named_parameters() if not each.requires_grad)
            weights = {key: value.clone() for key, value in network.model.state_dict().items()}
            steps.append((weights, (tokens, layout, targets, scored)))
        return loss(network, tokens, layout, targets, scored, memory)

    words = " ".join(support.stories(20)).split()
    texts = [" ".join(words[at : at + 1 + at % 5]) for at in range(200)]  # so that rows hold several
    support.write_rows("text.jsonl", texts)
    try:
        with (
            patch.object(TokenPredictor, "loss", recording),
            patch("etude.hf.backend.model.logger") as logger,
        ):
            result = support.train(SETTINGS, "finetune")
    except etude.InputError as error:
        return "refused", [str(error)]

    assert len(steps) == 2
    losses, norms = (support.series(result, f"train/{metric}") for metric in ("loss", "grad_norm"))
    for step, (weights, batch) in enumerate(steps, start=1):
        if step == 2:  # the first has the weights that were saved, which checks how they were loaded
            theirs.load_state_dict(weights)
        theirs.train().zero_grad()
        for frozen_name in (
            frozen if hasattr(theirs.config, "vision_config") else ()
        ):  # all but the text model
            theirs.get_parameter(frozen_name).requires_grad_(False)
        expected = their_loss(theirs, *batch)
        expected.backward()
        assert losses[step] == pytest.approx(expected.item(), rel=1e-4)
        assert norms[step] == pytest.approx(gradient_norm(theirs).item(), rel=1e-2)
    if kind == "causal":
        tokens = torch.arange(5, 17)
        whole, changed = (logits_alone(theirs.eval(), x) for x in (tokens, tokens.where(tokens < 11, 30)))
        torch.testing.assert_close(whole[:6], changed[:6], atol=1e-3, rtol=1e-3)
    _, loading = type(theirs).from_pretrained(result.folder / "model", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    return "trained", re.match("Shortcuts .*?: (.*)", logger.info.call_args[0][0])[1].split(", ")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_it_has_the_loss_of_transformers_or_is_refused(kind, name):
    outcome, details = examine(kind, name)
    if outcome == NOT_SHRUNK:
        pytest.skip(f"{outcome}: {details[0]}")
    causes = "is not causal|not a causal or masked language model|reads at least"
    if (kind, name) == ("masked", "bart"):  # that class is the whole encoder-decoder
        causes = "only as a text-to-text model"
    assert outcome == "trained" or re.search(causes, details[0]), details[0]


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    counts = Counter()
    for case in (case for case in CASES if case[1] in sys.argv[1:] or len(sys.argv) == 1):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                outcome, details = examine(*case)
            except Exception as error:
                outcome, details = (
                    "FAILED",
                    [repr(error)[:300], traceback.extract_tb(error.__traceback__)[1].line],
                )
        counts.update((case[0], each) for each in [outcome, *(details if outcome == "trained" else ())])
        print(*case, outcome, ", ".join(details), sep="\t", flush=True)
    for (kind, what), count in sorted(counts.items()):
        print(f"{count:4} {kind}: {what}")
