"""From a config to a corpus and an objective."""

from pathlib import Path
from typing import Any

from etude.config.fields import settled
from etude.config.keys import build_options, updated
from etude.config.schema import Config
from etude.data.corpus import Corpus, RawCorpus
from etude.data.tokenizer import Tokenizer
from etude.engine.run_folder import RunFolder
from etude.errors import ConfigError, DataError
from etude.hub.tokenizer import load_tokenizer
from etude.objectives.base import Objective, Setup
from etude.objectives.registry import find_objective
from etude.observer import Observer
from etude.workflows.defaults import default_vocab_size
from etude.workflows.shape import architecture_of


def checked(config: Config) -> Config:
    """With the objective's options filled in. Finds the mistakes that need no data to be seen."""
    architecture_of(config.model, config.tokenizer.vocab_size or 1024, config.data.seq_len)
    if config.tokenizer.pretrained and config.tokenizer.vocab_size:
        raise ConfigError("tokenizer.vocab_size is for a new tokenizer. Give it or tokenizer.pretrained.")
    options = build_options(find_objective(config.objective.name).Options, config)
    return updated(
        config, {f"objective.{key}": value for key, value in options.model_dump(mode="json").items()}
    )


def new_tokenizer(config: Config, raw: RawCorpus) -> tuple[Config, Tokenizer]:
    """The tokenizer for a new run, and the config with what was decided about it."""
    pretrained = config.tokenizer.pretrained or raw.bundled_tokenizer()
    if pretrained:
        run = RunFolder(Path(pretrained))
        tokenizer = load_tokenizer(str(run.tokenizer if run.exists else pretrained))
    else:
        vocab_size = config.tokenizer.vocab_size or default_vocab_size(config, raw.train_bytes())
        config = updated(config, {"tokenizer.vocab_size": vocab_size})
        tokenizer = raw.train_tokenizer(vocab_size)
    return config, tokenizer.extended(config.tokenizer.add_tokens)


def stored_corpus(config: Config, observer: Observer) -> Corpus:
    """The data of a run that has begun, as this machine has it."""
    run, raw = RunFolder(Path(settled(config.out))), RawCorpus(config.data, observer)
    for key, fingerprint in raw.fingerprints().items():
        if fingerprint != run.record().data[key]:
            raise DataError(f"{key} has other content on this machine than the run was started with.")
    return raw.tokenize(Tokenizer.load(run.tokenizer))


def build_objective(config: Config, corpus: Corpus) -> Objective[Any, Any]:
    """`config` is resolved."""
    kind = find_objective(config.objective.name)
    architecture = architecture_of(config.model, corpus.tokenizer.vocab_size, config.data.seq_len)
    return kind(Setup(config, build_options(kind.Options, config), corpus, architecture))
