"""`etude export --format gguf`: finding how a model is used, so that llama.cpp and Ollama use it that way."""

from pathlib import Path

from etude.data.chat.prompt_format import PromptFormat
from etude.data.chat.template import is_chat_model
from etude.data.io.rows import format_names
from etude.hf.download import GENERATION_FILE
from etude.hf.gguf import refusal
from etude.hf.gguf.writer import Embedding, Generating
from etude.hf.inheritance import MODULES_FILE, read_json_value
from etude.inference.embed import EmbedOptions
from etude.inference.generate import Sampling
from etude.inference.model import Model
from etude.inference.sentence_transformers import SentenceModules, has_pooling
from etude.utils.logging import logger


def find_use(model: Model) -> Generating | Embedding:
    """Return the settings of `etude generate` for a language model, or else those of `etude embed`."""
    listing = model.companion_file(MODULES_FILE)
    if listing and has_pooling(read_json_value(listing)):
        logger.info("It is exported as an embedder, since it has the files of sentence-transformers")
        return _sentence_embedding(model, listing)
    if model.network.kind == "causal":
        _warn_of_prompt_format(model)
        return Generating(**Sampling().for_model(model.companion_file(GENERATION_FILE)).sampler._asdict())
    logger.info("It is exported as an embedder, which gives the mean of its last layer's states")
    return Embedding("mean", EmbedOptions().max_tokens(model.network.architecture))


def _warn_of_prompt_format(model: Model) -> None:
    """Point out the text that Etude puts around a prompt, and that no chat template carries."""
    own = PromptFormat.of(model.tokenizer)
    if own.pattern:
        logger.warning(f"llama.cpp and Ollama apply no pattern, so write each prompt as {own.pattern!r}")
    if own.system and not is_chat_model(model.tokenizer):
        logger.warning(f"it has no chat template, so begin each prompt with {own.system!r} and a blank line")


def _sentence_embedding(model: Model, listing: Path) -> Embedding:
    """Return a sentence-transformers model's use. llama.cpp only pools the states, and normalizes."""
    kinds = [str(module.get("type")).rpartition(".")[2] for module in read_json_value(listing)[2:]]
    if lost := [kind for kind in kinds if kind not in ("Normalize", "Dropout")]:
        raise refusal(f"its sentence-transformers module {lost[0]} would be lost")
    modules = SentenceModules.read(model.companion_file, model.source)
    if modules is None:
        raise refusal("it is a cross-encoder, whose scores would be lost")
    if len(modules.steps) > kinds.count("Normalize"):
        raise refusal("it sets truncate_dim, and llama.cpp would give whole vectors")
    if modules.lower_case and not model.tokenizer.is_wordpiece:
        raise refusal("it sets do_lower_case, which llama.cpp does only for WordPiece")
    if modules.prompts and not modules.pools_prompt:
        raise refusal("its pooling leaves out the prompt, and llama.cpp's would not")
    if modules.prompts:
        names = format_names(modules.prompts)
        logger.warning(f"llama.cpp adds no prompt to a text, so you must add the model's own: {names}")
    length = modules.find_length(model.tokenizer) or model.network.architecture.context
    return Embedding(" and ".join(modules.poolings), length)
