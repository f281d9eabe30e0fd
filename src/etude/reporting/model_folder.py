"""What a model's card says of the model itself. It is read from the folder, so it is true of any export."""

import math
from collections.abc import Mapping
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

from etude.data.chat.prompt_format import PATTERN
from etude.data.chat.template import TUNED_ON_CHAT, is_chat_model
from etude.data.text.tokenizer import SETTINGS_FILE, TEMPLATE_FILE
from etude.errors import InputError
from etude.hf.backend.loading import read_backend_config
from etude.hf.download import ADAPTER_CONFIG, GENERATION_FILE
from etude.hf.families.registry import FAMILIES, has_stock_class, is_headless, read_kind, why_not_native
from etude.hf.gguf import MODEL_FILE as GGUF_FILE
from etude.hf.gguf.modelfile import MODELFILE
from etude.hf.import_model import read_model_config
from etude.hf.inheritance import MODULES_FILE, read_json_value
from etude.hf.peft.config import OWN_FILE, POSITIONS, QUANTIZE
from etude.hf.task_config import read_task_config
from etude.hf.tensor_files import LazyTensor, open_tensors, open_weights
from etude.hf.tokenizer import read_tokenizer
from etude.inference.sentence_transformers import has_pooling
from etude.model.config import REWARD, SPEECH_SEQ2SEQ
from etude.tasks.base import Task
from etude.tasks.registry import find_task
from etude.utils import files

_EXAMPLE_TEXT = "The station is past the bridge."
_KINDS = {  # what each kind of network without a task is called, and its task on the Hugging Face hub
    "causal": ("causal language model", "text-generation"),
    "masked": ("masked language model", "fill-mask"),
    "pairs": ("masked language model", "fill-mask"),
    "infilling": ("blank-filling language model", None),
    "discriminator": ("replaced-token detector", "feature-extraction"),
    "speech": ("speech encoder", "feature-extraction"),
}


class Pattern(NamedTuple):
    """The pattern that a model's prompts were written in, and a row to fill it with."""

    text: str
    row: dict[str, str]

    @property
    def filled(self) -> str:
        """The prompt for the example's row."""
        parts = Formatter().parse(self.text)
        return "".join(literal + self.row.get(name or "", "") for literal, name, _, _ in parts)

    @property
    def suits_format_map(self) -> bool:
        """Whether `str.format_map` can fill it, which takes a column called `a.b` for an attribute."""
        try:
            self.text.format_map(self.row)
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return True


class Language(NamedTuple):
    """The language that a model transcribes."""

    code: str
    name: str


class ModelFolder:
    """What a folder's files say of the model in it, and of the library that loads it."""

    def __init__(self, folder: Path, merged: Mapping[str, Any] | None) -> None:
        config = merged or read_model_config(folder)
        self.model_type = config["model_type"]
        read_config = read_backend_config if why_not_native(config) else FAMILIES[self.model_type].read_config
        self.architecture, self.task = read_config(config), read_task_config(config)
        self.kind = "headless" if is_headless(config) else read_kind(config)
        self.is_reward_model = self.kind == REWARD
        self.generates = self.kind == "causal"
        self.chats = (self.is_reward_model or self.generates) and _is_tuned_on_chat(folder, self.generates)
        self.pattern = _read_pattern(folder, config) if self.generates else None
        self.language = _read_language(folder) if self.kind == SPEECH_SEQ2SEQ else None
        self.has_cloze_pattern = (folder / "etude_cloze.json").is_file()

        self.title, self.pipeline = _KINDS.get(self.kind, ("text encoder", "feature-extraction"))
        self.usage, self.has_labels = Task.usage, False
        if registered := find_task(self.kind, self.architecture):
            self.title, self.pipeline, self.usage = registered.title, registered.hub_task, registered.usage
            self.has_labels = registered.outputs is None
        self.has_head = bool(registered and registered.head)
        self.has_own_usage = self.usage != Task.usage
        modules = folder / MODULES_FILE
        is_embedder = self.kind == "headless" and modules.is_file() and has_pooling(read_json_value(modules))
        if is_embedder:
            self.title, self.pipeline = "text embedder", "sentence-similarity"
        if self.task and self.task.problem == "regression":
            self.title = self.title.replace("classifier", "regression model")

        name = "".join(config.get("architectures") or ())
        self.stock_class = None  # in `transformers`. It goes into code, so it must be an identifier.
        if has_stock_class(self.model_type, self.kind):
            self.stock_class = name if name.isidentifier() else "AutoModel"

        self.tags: list[str] = []  # for the hub, beside its library
        if (folder / "model.onnx").is_file():
            self.format = self.library = "onnx"
        elif (folder / GGUF_FILE).is_file():
            self._read_gguf(folder / MODELFILE)
        elif merged is not None:
            self.format = "lora"
            self._count(open_tensors(folder / "adapter_model.safetensors"))
            adapter = files.read_json(folder / ADAPTER_CONFIG)
            base, self.revision = Path(str(adapter.get("base_model_name_or_path"))), adapter.get("revision")
            own = _read_optional(folder / OWN_FILE)
            self.has_local_base, self.has_positions = base.is_dir(), bool(own.get(POSITIONS))
            self.is_quantized, self.has_generation = QUANTIZE in own, (folder / GENERATION_FILE).is_file()
            has_experts = any(
                "experts" in name and value for name, value in (config.get("text_config") or config).items()
            )
            # `transformers` opens no checkpoint, and quantizes no experts.
            is_foreign = (base / files.MANIFEST).is_file() or (self.is_quantized and has_experts)
            self.library = "peft" if self.stock_class and not is_foreign else "etude"
        else:
            self.format = "hf"
            self.library = "transformers" if self.stock_class and not self.has_cloze_pattern else "etude"
            self._count(open_weights(folder))
        if is_embedder and self.library in ("transformers", "peft"):
            self.library = "sentence-transformers"
        if self.generates and self.chats:
            self.title = "chat model"

    def _read_gguf(self, modelfile: Path) -> None:
        """Read the model's use from its Modelfile. Only a chat that Ollama cannot write leaves it without."""
        self.format = self.library = "gguf"
        self.has_modelfile = modelfile.is_file()
        self.tags = ["gguf", "llama.cpp", *(["ollama"] if self.has_modelfile else [])]
        lines = modelfile.read_text(encoding="utf-8").splitlines() if self.has_modelfile else None
        self.generates = lines is None or any(line.startswith("PARAMETER temperature ") for line in lines)
        self.chats = lines is None or 'TEMPLATE """{{ .Prompt }}"""' not in lines
        if not self.generates:  # it has no head, whichever the model had
            self.title, self.pipeline = "text embedder", "feature-extraction"
            self.task, self.has_labels, self.pattern = None, False, None

    def _count(self, tensors: Mapping[str, LazyTensor]) -> None:
        """Note the parameters, and the largest tensor's dtype: a 16-bit model may keep its norms in fp32."""
        floats = [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point]
        largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
        self.dtype = str(largest.dtype).removeprefix("torch.") if largest else "integers"
        self.parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())


def _is_tuned_on_chat(folder: Path, may_guess: bool) -> bool:
    """Return whether the model reads chats. One that Etude has not tuned leaves that to a guess."""
    settings = _read_optional(folder / SETTINGS_FILE)
    has_template = settings.get("chat_template") or (folder / TEMPLATE_FILE).is_file()
    if TUNED_ON_CHAT in settings or not (may_guess and has_template):
        return bool(settings.get(TUNED_ON_CHAT))
    try:
        return is_chat_model(read_tokenizer(folder))
    except InputError:  # an example could not apply such a template either
        return False


def _read_pattern(folder: Path, config: Mapping[str, Any]) -> Pattern | None:
    """Return the tokenizer's pattern, or the config's: a GGUF export has no tokenizer's files to hold it."""
    text = _read_optional(folder / SETTINGS_FILE).get(PATTERN) or config.get(PATTERN)
    if not (text and isinstance(text, str)):
        return None
    try:
        return Pattern(text, {name: _EXAMPLE_TEXT for _, name, _, _ in Formatter().parse(text) if name})
    except ValueError:
        return None


def _read_language(folder: Path) -> Language | None:
    """Return the language that a Whisper model writes, or None if it detects that of each recording."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    generation = _read_optional(folder / GENERATION_FILE)
    named = "en" if generation.get("is_multilingual") is False else generation.get("language")
    word = str(named).strip("<|>").lower()
    code = TO_LANGUAGE_CODE.get(word, word)
    return Language(code, LANGUAGES[code].title()) if code in LANGUAGES else None


def _read_optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}
