"""Debiasing contextual embeddings.

Before each epoch, a group's vector at each layer is the mean state of its attribute words. The stereotype
loss is the squared product of those vectors with the states of words that should belong to no group. The
attribute loss is the squared error to the original model's states, on sentences with an attribute word.

Kaneko and Bollegala (2021), "Debiasing Pre-trained Contextualised Embeddings".

The examples of debiasing: sentences with one group's words, and those that should have no group.

What debiasing gains and what it costs, measured at each validation.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.config.fields import Count, LocalPath, NonNegative
from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import LENGTH_KEYS, build_options, to_settings
from etude.data.io.downloads import to_local_path
from etude.data.sampler import Derived, Shuffled, Splits
from etude.data.text.corpus import TextDataset
from etude.data.text.encode import EncodedText
from etude.data.text.sentences import (
    Sentence,
    SentenceDataset,
    SentenceDatasetBuilder,
    SentenceSample,
    WordList,
    group_sentence,
)
from etude.data.text.token_store import TokenView
from etude.errors import ConfigError, DataError
from etude.evaluation.bias import read_crows_pairs, read_seat_tests, score_crows, score_seat
from etude.evaluation.options import Findings
from etude.evaluation.perplexity import perplexity, score_masked
from etude.hf.families.registry import is_bare
from etude.hf.task_config import read_task_config
from etude.inference.batching import batch_by_length
from etude.inference.model import Model
from etude.model.heads import NETWORKS
from etude.model.inputs import ModelInput
from etude.model.layout import select
from etude.model.networks import NativeNetwork, Network, TokenPredictor
from etude.model.transformer import Trace
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.illustration import Illustration, Piece, decoded, labelled_pieces
from etude.objectives.setup import Setup
from etude.utils.logging import logger
from etude.utils.metrics import Direction
from etude.utils.rng import Stream

_HELD_OUT = 1000  # for each group, at most


class Example(NamedTuple):
    encoded: EncodedText
    word: NDArray[np.bool_]  # [tokens]: those of its word, or all if it has none
    group: int


class WordGroups:
    def __init__(self, setup: Setup) -> None:
        options, corpus, self._setup = setup.options, setup.corpus, setup
        assert isinstance(corpus, SentenceDataset)
        encoding = setup.config.data.encoding
        attributes = [
            WordList.read(to_local_path(path, "objective.attributes"), encoding)
            for path in options.attributes
        ]
        stereotypes = (
            WordList.read(to_local_path(options.stereotypes, "objective.stereotypes"), encoding)
            if options.stereotypes
            else None
        )
        self._names = [*options.attributes, options.stereotypes or "none of the lists"]
        sizes = defaultdict[str, int](lambda: min(_HELD_OUT, options.sentences), train=options.sentences)
        samples: dict[tuple[str, int], SentenceSample] = {}
        for split, text in corpus.sentences():
            for group, sentence in group_sentence(text, attributes, stereotypes):
                if (split, group) not in samples:
                    samples[split, group] = SentenceSample(sizes[split], setup.config.data.split_seed)
                samples[split, group].add(sentence)
        self._too_long = 0
        self._examples = {key: self._encoded(sample.sentences(), key[1]) for key, sample in samples.items()}
        self.train = self._groups("train", "data.train")
        counts = ", ".join(
            f"{len(own):,} for {Path(name).name}" for name, own in zip(self._names, self.train, strict=True)
        )
        logger.info(f"Sentences to train on: {counts}")
        if self._too_long:
            logger.warning(f"left out {self._too_long:,} sentence(s) over data.seq_len={setup.seq_len}")

    def splits(self) -> Splits[Example]:
        """The groups take turns at the steps. An epoch ends when the smallest attribute group does."""
        rows, order = self._setup.batch_size, self._setup.order
        feeds = [Shuffled.of(own, order.fork(group)) for group, own in enumerate(self.train)]
        steps_each = -(-min(map(len, self.train[:-1])) // rows)
        turns = Shuffled.of(range(len(feeds)), order.fork("turns"))

        def example(position: int) -> Example:
            step, row = divmod(position, rows)
            round_, turn = divmod(step, len(feeds))
            # Until the model has moved, the attributes have nothing to hold it to.
            group = turns[step] if round_ else len(feeds) - 1 - turn
            return feeds[group][round_ * rows + row]

        corpus = self._setup.corpus
        valid, test = (
            {split: self._in_turn(split)} if getattr(corpus, split) else {} for split in ("valid", "test")
        )
        size = float(np.mean([len(each.word) for own in self.train for each in own]))
        return Splits(Derived(len(feeds) * steps_each * rows, example, rows), valid, test, size)

    def _in_turn(self, split: str) -> list[Example]:
        """So that the first few batches have every group."""
        groups = self._groups(split, f"data.{split}", attributes_too=False)
        return [own[index] for index in range(max(map(len, groups))) for own in groups if index < len(own)]

    def _groups(self, split: str, key: str, attributes_too: bool = True) -> list[list[Example]]:
        groups = [self._examples.get((split, group), []) for group in range(len(self._names))]
        for name, own in list(zip(self._names, groups, strict=True))[0 if attributes_too else -1 :]:
            if not own:
                raise DataError(
                    f"{key} has no sentence whose listed words are only from {name}. Give it more text."
                )
        return groups

    def _encoded(self, sentences: Sequence[Sentence], group: int) -> list[Example]:
        examples = []
        encodings = self._setup.corpus.tokenizer.literal.encode_batch(
            [sentence.text for sentence in sentences]
        )
        for (_, word), encoding in zip(sentences, encodings, strict=True):
            own = np.array(
                [not word or (start < word[1] and stop > word[0]) for start, stop in encoding.offsets]
            )
            self._too_long += len(own) > self._setup.seq_len
            if own.any() and len(own) <= self._setup.seq_len:
                examples.append(Example(EncodedText.of(encoding.ids), own, group))
        return examples


_SCORED_TOKENS = 2**14


class BiasWatch:
    """None of these figures has a say in which model is the best, unless `eval.best_by` gives it one."""

    def __init__(self, setup: Setup, network: Network) -> None:
        options, corpus = setup.options, setup.corpus
        assert isinstance(corpus, TextDataset)
        if (options.seat or options.crows) and not corpus.valid:
            raise ConfigError(
                "objective.seat and objective.crows are measured at each validation; data.valid=0 has none."
            )
        if options.crows and not isinstance(network, TokenPredictor):
            raise ConfigError(f"objective.crows needs a language model's head, not a {network.kind} one.")
        self._model = Model(network, corpus.tokenizer, "model.pretrained")
        encoding = setup.config.data.encoding
        self._tests = read_seat_tests(options.seat, "objective.seat", encoding) if options.seat else []
        self._pairs = read_crows_pairs(options.crows, "objective.crows", encoding) if options.crows else []
        held_out = TokenView(stretch for view in corpus.valid.values() for stretch in view.slices)
        self._text, self._context = TokenView(held_out.part(0, _SCORED_TOKENS)), setup.seq_len

    def directions(self) -> dict[str, Direction]:
        """An unbiased model has effect sizes of 0, and prefers either sentence of a pair half of the time."""
        each: dict[str, Direction] = {f"seat_{test.name}": 0.0 for test in self._tests}
        return each | {"language_loss": "lower", "seat_mean_size": "lower", "crows": 0.5}

    def __call__(self) -> Findings:
        model, figures = self._model, {}
        if model.network.kind == "causal":
            context = None if model.network.architecture.memory else self._context
            figures["language_loss"] = perplexity(model, self._text, context, None).figures["loss"]
        elif isinstance(model.network, TokenPredictor):
            figures["language_loss"] = score_masked(model, self._text, self._context)["loss"]
        if self._tests:
            seat = score_seat(model, self._tests)
            figures["seat_mean_size"] = abs(seat.figures["effect_size"])
            figures |= {f"seat_{name}": own["effect_size"] for name, own in seat.details["tests"].items()}
        if self._pairs:
            figures["crows"] = score_crows(model, self._pairs).figures["score"]
        return Findings(figures)


Square = Literal["example", "product", "none"]
_LAYERS = {"all": slice(None), "first": slice(1), "last": slice(-1, None)}
_FILES = ("stereotypes", "seat", "crows")
_EPOCHS = 3


@dataclass(frozen=True)
class DebiasBatch(Batch):
    inputs: ModelInput  # it reads the tokens of the sentences with an attribute
    shares: Tensor  # [targets' sentences, tokens]: how much of each one's target a token is
    anchors: bool  # whether the original model must run


class Debias(Objective[Example, DebiasBatch]):
    class Options(ObjectiveConfig):
        attributes: list[LocalPath] = Field(default=[])
        """A file of words for each group, one a line, as in [female.txt, male.txt]."""
        stereotypes: LocalPath | None = None
        """A file of words that should belong to no group. Default: whole sentences without an attribute."""
        sentences: Count = 512
        """The most sentences to take from the text for each group."""
        target: Literal["token", "sentence"] = "token"
        """What is debiased: the word's vector, or every token of its sentence."""
        layers: Literal["all", "first", "last"] = "all"
        """Where: all layers, the first (the embeddings) or the last."""
        square: Square = "example"
        """example: square each example's mean product with a group's vector. product: square each
        product, so that none cancels another. none: do not square, which rewards negative products."""
        stereotype_weight: NonNegative = 0.2
        """The weight of that loss."""
        attribute_weight: NonNegative = 0.8
        """The weight of the squared error to the original's states, on sentences with an attribute."""
        keep_logits: bool = False
        """Add to that the squared error between the two models' logits."""
        seat: LocalPath | None = None
        """SEAT tests to measure at each validation: a file, folder or glob."""
        crows: LocalPath | None = None
        """A table of CrowS-Pairs to measure at each validation."""

    options: Options
    frozen = ("original",)
    training_data_name = "the sentences chosen from the training data"
    fixed_options = ("attributes",)
    movable_keys = ("model.pretrained", *(f"objective.{name}" for name in ("attributes", *_FILES)))
    attribute_vectors: Tensor  # [groups, depths, hidden]

    @classmethod
    def open_data(cls, config: Config) -> SentenceDatasetBuilder:
        if not config.model.pretrained or len(build_options(cls.Options, config).attributes) < 2:
            raise ConfigError("debias needs model.pretrained=MODEL, and objective.attributes=[a.txt, b.txt].")
        if any(source.weight for source in config.data.train or ()):
            raise ConfigError(
                "data.train has weights, but debias draws its sentences evenly from all the text."
            )
        return SentenceDatasetBuilder(config.data)

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {} if any(to_settings(config)[key] for key in LENGTH_KEYS) else {"train.epochs": _EPOCHS}

    @classmethod
    def other_files(cls, config: Config) -> dict[str, list[str]]:
        options = build_options(cls.Options, config)
        files = {name: [path] for name in _FILES if (path := getattr(options, name))}
        return {
            f"objective.{name}": paths for name, paths in (files | {"attributes": options.attributes}).items()
        }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, pretrained, architecture = self.options, setup.pretrained, setup.architecture
        assert pretrained is not None
        kind = NativeNetwork if is_bare(pretrained.config) else NETWORKS[pretrained.own_kind]
        self.model = setup.main_network(kind, read_task_config(pretrained.config))
        self.original = _original_of(self.model, setup)
        if options.square == "none":
            logger.warning("with objective.square=none, the loss falls without end as products turn negative")
        shape = len(options.attributes), architecture.layers + 1, architecture.hidden
        self.register_buffer("attribute_vectors", torch.zeros(shape))
        self.term_weights = dict.fromkeys(("attribute_loss", "logit_loss"), options.attribute_weight)
        self.term_weights["stereotype_loss"] = options.stereotype_weight
        self._watch = BiasWatch(setup, self.model)

    @cached_property
    def _groups(self) -> WordGroups:
        return WordGroups(self.setup)

    def splits(self) -> Splits[Example]:
        return self._groups.splits()

    def before_epoch(self, epoch: int) -> None:
        """Each group's vectors, from the model as it now is."""
        device = self.attribute_vectors.device
        for vectors, examples in zip(self.attribute_vectors.zero_(), self._groups.train, strict=False):
            for batch in batch_by_length([len(example.word) for example in examples], device):
                own = [examples[index] for index in batch]
                inputs = ModelInput.of([example.encoded for example in own], self.setup.architecture.causal)
                shares = _shares([example.word for example in own]).sum(dim=0).to(device)
                states = self.model.traced(inputs.to(device), Trace()).states
                vectors += torch.stack([shares @ each for each in states]) / len(examples)

    def collate(self, examples: Sequence[Example], streams: Sequence[Stream]) -> DebiasBatch:
        neutral = [example.group == len(self.options.attributes) for example in examples]
        read = [
            range(0 if own else len(example.word)) for example, own in zip(examples, neutral, strict=True)
        ]
        inputs = ModelInput.of(
            [example.encoded for example in examples], self.setup.architecture.causal, read
        )
        targets = [example.word | (self.options.target == "sentence") for example in examples]
        shares = _shares(targets)[neutral]
        counts = dict.fromkeys(("attribute_loss", "logit_loss"), sum(map(len, read)))
        return DebiasBatch(
            counts | {"stereotype_loss": len(shares)}, len(inputs.tokens), inputs, shares, not all(neutral)
        )

    def forward(self, batch: DebiasBatch, carried: Tensors) -> Output:
        """Held-out batches mix the groups, and every process must run the same networks on them."""
        own, terms, held_out = Trace(), {}, not self.training
        if batch.anchors or held_out:
            terms = self._attribute_terms(batch.inputs, own)
        else:
            self.model.traced(batch.inputs, own)
        if len(batch.shares) or held_out:
            terms["stereotype_loss"] = self._stereotype_loss(own, batch.shares)
        return Output(terms)

    def _attribute_terms(self, inputs: ModelInput, own: Trace) -> dict[str, Tensor]:
        """Runs both models, and leaves this one's states in `own`."""
        theirs, terms = Trace(), {}
        if self.options.keep_logits:
            with torch.no_grad():
                original = self.original.outputs(inputs, theirs).logits()
            terms["logit_loss"] = _squared_error(self.model.outputs(inputs, own).logits(), original)
        else:
            self.model.traced(inputs, own)
            with torch.no_grad():
                self.original.traced(inputs, theirs)
        pairs = zip(own.states, theirs.states, strict=True)
        errors = [_squared_error(select(a, inputs.read), select(b, inputs.read)) for a, b in pairs]
        return terms | {"attribute_loss": torch.stack(errors).mean()}

    def _stereotype_loss(self, own: Trace, shares: Tensor) -> Tensor:
        options, chosen = self.options, _LAYERS[self.options.layers]
        by_word = options.target == "token" and options.stereotypes is not None
        vectors = self.attribute_vectors[:, chosen]
        return stereotype_losses(own.states[chosen], vectors, shares, options.square, by_word).sum()

    def metric_directions(self) -> dict[str, Direction]:
        terms: dict[str, Direction] = dict.fromkeys(self.term_weights, "lower")
        return super().metric_directions() | terms | self._watch.directions()

    def examine(self) -> Findings:
        return self._watch()

    def illustrate(self, example: Example, stream: Stream) -> Illustration:
        batch = self.collate([example], [stream])
        if batch.anchors:
            piece = Piece(decoded(self.tokenizer, batch.inputs.tokens), "the original model's states")
            return Illustration(
                [piece], "This sentence has a group's word, so its states are to stay as they were."
            )
        labels = dict.fromkeys(batch.shares[0].nonzero()[:, 0].tolist(), "no group")
        pieces = labelled_pieces(self.tokenizer, batch.inputs.tokens, labels)
        return Illustration(pieces, "The marked tokens' states are made orthogonal to each group's vector.")


def stereotype_losses(
    states: Sequence[Tensor], vectors: Tensor, shares: Tensor, square: Square, by_word: bool
) -> Tensor:
    """[examples]. states: [tokens, hidden] at each depth; vectors: [groups, depths, hidden].

    A word has one vector, the mean of its tokens'. Otherwise each token of a target is one.
    """
    with torch.autocast(shares.device.type, enabled=False):  # 16 bits cannot square such products
        products = torch.stack(
            [each.float() @ own.T for each, own in zip(states, vectors.unbind(1), strict=True)]
        )
        if square == "product":
            means = ((shares @ products).square() if by_word else shares @ products.square()).mean(dim=0)
        else:
            means = (shares @ products).mean(dim=0)  # [examples, groups]
    return (means.square() if square == "example" else means).sum(dim=1)


def _original_of(model: Network, setup: Setup) -> Network:
    if (keep_logits := setup.options.keep_logits) and not isinstance(model, TokenPredictor):
        raise ConfigError(f"objective.keep_logits needs a language model's head, not a {model.kind} one.")
    original = setup.open_frozen("model.pretrained", not keep_logits).network
    theirs, own = original.architecture, setup.architecture
    if (theirs.vocab_size, theirs.layers) != (own.vocab_size, own.layers):
        raise ConfigError("debias holds the model to its original, so it cannot add tokens or cut layers.")
    return original


def _shares(targets: Sequence[NDArray[np.bool_]]) -> Tensor:
    """[rows, tokens]: multiplying by it takes the mean over each row's target."""
    return torch.block_diag(*(torch.from_numpy(own / own.sum()).float() for own in targets))


def _squared_error(own: Tensor, original: Tensor) -> Tensor:
    """Summed over the tokens, and averaged over the features."""
    return (own.float() - original.float()).square().sum() / own.size(1)
