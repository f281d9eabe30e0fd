"""What the tests of post-training share: tiny models, and gradients under the names that TRL's have."""

import re
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file

from etude.assembly.open_run import RunRequest
from etude.config.recipes import read_recipe
from etude.hf.peft.export_adapter import write_lora
from etude.model.lazy_weights import materialize

import support
from chat_models import published, tokenizer_for

END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "When the water is high."}}]
BACKEND = {"model.family": "transformers"}
ON_A_CPU = {"bf16": False, "use_cpu": True, "report_to": []}  # TRL's arguments


def chat_tokenizer(template="qwen2_5", end=END):
    """It pads with the token that ends a turn, as SmolLM2's does."""
    tokenizer = tokenizer_for(published(template), eos=end)
    tokenizer.pad_token = end
    return tokenizer


def objective_of(recipe, settings):
    request = RunRequest(read_recipe(recipe, settings), False)
    return materialize(request.prepare().build_objective(0, starting=True))


def moved_model(base, lora):
    """Return a model that has trained away from `base`, and the folder that Etude loads it from."""
    torch.manual_seed(1)
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained("moved")
    hf.AutoTokenizer.from_pretrained(base).save_pretrained("moved")
    return model, "moved"


def take_weights(objective, other):
    """Give an objective's model the weights of another's, as if it had trained."""
    objective.model.load_state_dict(other.model.state_dict())


def their_gradients(model):
    return {
        re.sub(r"\.(modules_to_save\.)?default", "", name): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def our_gradients(objective):
    """Return the gradients as an export would name them. This overwrites the weights."""
    for parameter in objective.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    if not objective.model.lora:
        return support.as_exported(objective.model)
    Path("gradients").mkdir()
    write_lora(Path("gradients"), objective.model, objective.tokenizer)
    return load_file("gradients/adapter_model.safetensors")
