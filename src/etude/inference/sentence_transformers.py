"""The steps by which a sentence-transformers model makes a text's vector, as its own files list them.

They are followed without that library, and no code that the files name is run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import tokenizers
import torch.nn.functional as F
from torch import Tensor, nn

from etude.config.settings import validate_stored
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError, suggest
from etude.hf.download import WEIGHTS_FILE
from etude.hf.inheritance import EMBEDDER_CONFIG, MODULES_FILE, open_module_tensors, read_json_value
from etude.inference.pooling import POOLINGS
from etude.model.networks import Inheritance, Inherited
from etude.utils.remote_fs import is_plain_name

FindFile = Callable[[str], Path | None]
Step = Callable[[Tensor], Tensor]

QUERY, DOCUMENT = "query", "document"
_DOCUMENT_NAMES = (DOCUMENT, "passage", "corpus")
_BODY_FILE = "sentence_bert_config.json"
# Early releases named the body's settings after its family.
_BODIES = ("Transformer", "BERT", "RoBERTa", "DistilBERT", "CamemBERT", "ALBERT", "XLMRoBERTa", "XLNet")
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_POOLING_FLAGS = {  # as older releases give the modes, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")
# Settings of the body that change how it is loaded or called.
_UNSUPPORTED_SETTINGS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs", "tokenizer_name_or_path"),
)


@dataclass(frozen=True)
class _Module:
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        """Its class's name. The library's own have moved between its packages, so they go without one."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


@dataclass(frozen=True)
class SentenceModules:
    """What a sentence-transformers model does before and after its transformer."""

    max_length: int | None  # None leaves it to the tokenizer
    lower_case: bool
    prompt: str  # goes before every text, unless another is asked for
    prompts: Mapping[str, str]  # by name, such as `query`
    pools_prompt: bool
    poolings: tuple[str, ...]
    steps: tuple[Step, ...]  # from the pooled vector to the final one

    @classmethod
    def read(cls, find: FindFile, source: str) -> "SentenceModules | None":
        """Read the modules of the model `source`, or return None if it is no sentence-transformers model."""
        return cls._parse(_Files.in_folder(find, source))

    @classmethod
    def inherited(cls, inheritance: Inheritance, source: str) -> "SentenceModules | None":
        """Read them from the files that a run's network has inherited, and will export."""
        files = inheritance.inherited.files
        return cls._parse(
            _Files(
                files.get, lambda folder: inheritance.tensors().get(f"{folder}/{WEIGHTS_FILE}", {}), source
            )
        )

    @classmethod
    def _parse(cls, files: "_Files") -> "SentenceModules | None":
        modules = files.modules()
        if not modules:
            return None
        overall = files.settings(EMBEDDER_CONFIG)
        if overall.get("model_type") == "CrossEncoder":  # which scores pairs, and has no vector of its own
            return None
        body, *rest = modules
        if body.kind not in _BODIES:
            raise files.unsupported(f"its first module is {body.type}")
        if not rest or rest[0].kind != "Pooling":
            following = rest[0].type if rest else "no pooling"
            raise files.unsupported(f"its transformer is followed by {following}")
        settings = _read_body_settings(files, body)
        pooling = files.settings(rest[0].file("config.json"), required=True)
        steps = [_build_step(files, module) for module in rest[1:] if module.kind != "Dropout"]
        if dim := files.setting(int | None, overall, "truncate_dim"):
            steps.append(lambda vectors: vectors[..., :dim])
        prompts = files.setting(dict[str, str | None] | None, overall, "prompts") or {}
        return cls(
            files.setting(int | None, settings, "max_seq_length"),
            bool(settings.get("do_lower_case")),
            prompts.get(files.setting(str | None, overall, "default_prompt_name")) or "",
            {name: prompt for name, prompt in prompts.items() if prompt},
            bool(pooling.get("include_prompt", True)),
            _read_poolings(files, pooling),
            tuple(steps),
        )

    def find_length(self, tokenizer: Tokenizer) -> int | None:
        """Return the most tokens that it reads of a text, if it or its tokenizer says."""
        return self.max_length or int(tokenizer.settings.get("model_max_length") or 0) or None

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return a copy of the tokenizer that reads texts as the library does."""
        own = tokenizer.with_settings()
        if self.lower_case:
            steps = [tokenizers.normalizers.Lowercase(), *filter(None, [own.backend.normalizer])]
            own.backend.normalizer = tokenizers.normalizers.Sequence(steps)
        return own.reading_special_tokens  # which prompts rely on

    def find_prompt(self, name: str | None) -> str:
        """Return the prompt of this name, or the default. A model need have none for queries or documents."""
        if name is None:
            return self.prompt
        if name not in (*self.prompts, QUERY, DOCUMENT):
            raise ConfigError(
                f"The model has no prompt {name}. {suggest(name, [*self.prompts, QUERY, DOCUMENT])}"
            )
        names = _DOCUMENT_NAMES if name == DOCUMENT else (name,)
        return next((self.prompts[each] for each in names if each in self.prompts), "")

    def count_unpooled_tokens(self, tokenizer: Tokenizer, prompt: str) -> int:
        """Count the first tokens of a text that the pooling leaves out, because they are the prompt's."""
        if self.pools_prompt or not prompt:
            return 0
        ids = tokenizer.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in tokenizer.special_tokens else len(ids)

    def finish(self, pooled: Tensor) -> Tensor:
        """Return the texts' final vectors, from the pooled [rows, features]."""
        for step in self.steps:
            pooled = step(pooled)
        return pooled


def with_modules(
    inherited: Inherited,
    hidden: int,
    length: int,
    pooling: str | None,
    prompts: Mapping[str, str],
    default: str | None,
) -> Inherited:
    """Return a model's inheritance with the files by which sentence-transformers gives a run's vectors.

    Its own modules stay, if it has any, and so do the prompts that `prompts` and `default` do not replace.
    """
    files: dict[str, Any] = dict(inherited.files)
    if not has_pooling(files.get(MODULES_FILE)):
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        files |= {_BODY_FILE: {}, EMBEDDER_CONFIG: {}}
        files[MODULES_FILE] = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
        ]
    if pooling:
        flags = {flag: mode == pooling for flag, mode in _POOLING_FLAGS.items()}
        files[f"{files[MODULES_FILE][1]['path']}/config.json"] = {"word_embedding_dimension": hidden, **flags}
    files[_BODY_FILE] = {**files.get(_BODY_FILE, {}), "max_seq_length": length}
    config = files.get(EMBEDDER_CONFIG, {})
    own = dict(config.get("prompts") or {})
    document = prompts.get(DOCUMENT, next(filter(None, map(own.get, _DOCUMENT_NAMES)), ""))
    own |= {**prompts} | {name: document for name in _DOCUMENT_NAMES if name in (*own, DOCUMENT)}
    chosen = {"default_prompt_name": default} if default else {}
    files[EMBEDDER_CONFIG] = {**config, **chosen, "prompts": own, "similarity_fn_name": "cosine"}
    return replace(inherited, files=files)


def has_pooling(modules: Any) -> bool:
    """Return whether the content of a `modules.json` pools a transformer's states, as no reranker's does."""
    return isinstance(modules, list) and any(
        str(each.get("type")).endswith(".Pooling") for each in modules[1:2]
    )


def find_body_folder(find: FindFile, source: str) -> str:
    """Return the transformer's folder within the model's. Early releases used one such as `0_BERT`."""
    modules = _Files.in_folder(find, source).modules()
    return modules[0].path if modules and modules[0].kind in _BODIES else ""


@dataclass(frozen=True)
class _Files:
    """Reads the files of a model's modules, and words the errors."""

    read_json: Callable[[str], Any]  # gives None for a file that is not there
    read_tensors: Callable[[str], Mapping[str, Tensor]]  # of the module in a folder
    source: str

    @classmethod
    def in_folder(cls, find: FindFile, source: str) -> "_Files":
        @cache
        def read_tensors(folder: str) -> dict[str, Tensor]:
            return {name: each.read().float() for name, each in open_module_tensors(folder, find).items()}

        return cls(lambda name: read_json_value(path) if (path := find(name)) else None, read_tensors, source)

    def modules(self) -> list[_Module]:
        where = f"{self.source}: {MODULES_FILE}"
        modules: list[_Module] = validate_stored(list[_Module], self.read_json(MODULES_FILE) or [], where)
        if any(module.path and not is_plain_name(module.path) for module in modules):
            raise ModelError(f"{where} names a folder outside its own.")
        return modules

    def settings(self, name: str, required: bool = False) -> dict[str, Any]:
        value = self.read_json(name)
        if required and value is None:
            raise self.unsupported(f"it lacks {name}")
        return dict(validate_stored(dict[str, Any], value or {}, f"{self.source}: {name}"))

    def setting(self, kind: Any, settings: dict[str, Any], key: str) -> Any:
        return validate_stored(kind, settings.get(key), f"{self.source}: {key}")

    def weights(self, module: _Module, *required: str) -> Callable[[Tensor], dict[str, Tensor]]:
        """Return a function that gives the module's weights as they are now, fit to multiply a tensor."""
        if missing := [name for name in required if name not in self.read_tensors(module.path)]:
            raise self.unsupported(f"{module.path} lacks the weights of {missing[0]}")
        return lambda like: {name: each.to(like) for name, each in self.read_tensors(module.path).items()}

    def unsupported(self, reason: str) -> ModelError:
        return ModelError(
            f"Cannot make the vectors of {self.source} as sentence-transformers does: {reason}. "
            "Use that library, or choose a --pooling to get the transformer's own states."
        )


def _read_body_settings(files: _Files, body: _Module) -> dict[str, Any]:
    found = (files.settings(body.file(f"sentence_{family}_config.json")) for family in _FAMILIES)
    settings: dict[str, Any] = next(filter(None, found), {})
    if special := [key for key in _UNSUPPORTED_SETTINGS if settings.get(key)]:
        raise files.unsupported(f"it sets {special[0]}")
    task = settings.get("transformer_task", "feature-extraction")
    if task != "feature-extraction":
        raise files.unsupported(f"its transformer's task is {task}")
    modalities = files.setting(dict[str, dict[str, Any]] | None, settings, "modality_config") or {}
    if "message" in modalities:
        raise files.unsupported("it reads a text through its chat template")
    output = modalities.get("text", {}).get("method_output_name")
    if output not in (None, "last_hidden_state"):
        raise files.unsupported(f"it pools the transformer's {output}")
    return settings


def _read_poolings(files: _Files, settings: dict[str, Any]) -> tuple[str, ...]:
    named = files.setting(str | list[str] | None, settings, "pooling_mode")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = [named] if isinstance(named, str) else named or flagged or ["mean"]
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise files.unsupported(f"its pooling is {unknown[0]}")
    return tuple(modes)


def _build_step(files: _Files, module: _Module) -> Step:
    settings = files.settings(module.file("config.json"), required=module.kind == "Dense")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise files.unsupported(f"{module.path} works on {settings[key]}")
    if module.kind == "Normalize":
        return partial(F.normalize, dim=-1)
    if module.kind == "LayerNorm":
        weights = files.weights(module, "norm.weight", "norm.bias")
        return lambda x: F.layer_norm(x, x.shape[-1:], weights(x)["norm.weight"], weights(x)["norm.bias"])
    if module.kind == "Dense":
        return _build_dense(files, module, settings)
    raise files.unsupported(f"it has a module of the type {module.type}")


def _build_dense(files: _Files, module: _Module, settings: dict[str, Any]) -> Step:
    read_weights = files.weights(module, "linear.weight")
    named = files.setting(str | None, settings, "activation_function") or "torch.nn.Tanh"
    name = named.rpartition(".")[2]
    if not named.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise files.unsupported(f"{module.path} has the activation {named}")
    activation = getattr(nn, name)()

    def dense(vectors: Tensor) -> Tensor:
        weights = read_weights(vectors)
        residual = weights.get("residual.weight")
        result: Tensor = activation(F.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not settings.get("use_residual"):
            return result
        return result + (vectors if residual is None else F.linear(vectors, residual))

    return dense
